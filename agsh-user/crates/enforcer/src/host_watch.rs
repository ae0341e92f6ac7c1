//! Applies `host.toml` to what is already running: its floor to the live runs, and its programs to the kernel.
//!
//! A file that is not valid changes nothing here. New runs are refused until it is mended.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt as _;
use std::sync::Arc;
use std::time::Duration;

use agsh_base::error::{Context as _, Error, Result};
use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_bpf::Programs;
use agsh_host::Host;
use agsh_ipc::run::{RunId, RunRecord, Tier};
use agsh_policy::subset::find_counterexample;
use agsh_policy::{Evaluator, PathVariables, Pattern, SealedManifest};
use agsh_sys::path::normalize;
use nix::unistd::geteuid;

use crate::notice::Notice;
use crate::state::Enforcer;
use crate::{admission, grants};

const INTERVAL: Duration = Duration::from_secs(1);

/// For the installation's file and the machine's, the inode and the time of its last change.
type Stamps = [Option<(u64, i64, i64)>; 2];

#[derive(Default)]
struct Watch {
    stamps: Option<Stamps>,
    host: Option<Host>,
    /// The live runs that have the floor of `host`. A run that was starting during a change may not.
    current: BTreeSet<RunId>,
}

/// Applies the file once, and then starts the thread that watches it.
pub(crate) fn start(enforcer: &Arc<Enforcer>) -> Result<()> {
    let mut watch = Watch::default();
    watch.reload(enforcer);
    let enforcer = Arc::clone(enforcer);
    let work = move || {
        loop {
            watch.tighten_runs(&enforcer);
            std::thread::sleep(INTERVAL);
            watch.reload(&enforcer);
        }
    };
    std::thread::Builder::new().spawn(work).map(drop).context("cannot start a thread")
}

impl Watch {
    fn reload(&mut self, enforcer: &Enforcer) {
        let stamp = |home: &Home| home.host_policy().metadata().ok().map(|it| (it.ino(), it.ctime(), it.ctime_nsec()));
        let stamps = [stamp(&enforcer.home), stamp(&Home::system())];
        if self.stamps == Some(stamps) {
            return;
        }
        let Ok(host) = Host::load(&enforcer.home) else { return };
        self.stamps = Some(stamps);
        if let Err(error) = require_programs(enforcer, &host) {
            tracing::error!("cannot watch for the programs of [require]: {error}");
        }
        self.host = Some(host).filter(|_| stamps != [None; 2]);
        self.current.clear();
    }

    fn tighten_runs(&mut self, enforcer: &Enforcer) {
        let Some(host) = &self.host else { return };
        let live: BTreeSet<_> = lock(&enforcer.live).keys().copied().collect();
        for &id in live.difference(&self.current) {
            if let Err(error) = tighten(enforcer, host, id) {
                tracing::error!("ending run {id}, since the host's floor cannot be applied to it: {error}");
                enforcer.notify(Notice::Kill(id));
            }
        }
        self.current = live;
    }
}

fn require_programs(enforcer: &Enforcer, host: &Host) -> Result<()> {
    if !host.programs.is_empty() {
        enforcer.kernel()?;
    }
    // Earlier services may have left the map, with names that the file no longer has.
    match Programs::pinned(&enforcer.home).filter(|_| geteuid().is_root()) {
        Some(mut programs) => programs.replace(&host.programs),
        None => Ok(()),
    }
}

/// Adds to a run the lists of the floor that it lacks. None is ever taken away.
fn tighten(enforcer: &Enforcer, host: &Host, id: RunId) -> Result<()> {
    let Some(uid) = enforcer.record(id).map(|record| record.uid) else { return Ok(()) };
    let user = enforcer.user_state(uid);
    let _guard = lock(&user.grants_lock);
    let Some(old) = enforcer.record(id) else { return Ok(()) };
    // The run's `~` is its user's home unless `HOME` was set, so a failed lookup is no reason to end the run.
    let user_home = admission::look_up_user(uid, &old.sealed).map(|user| normalize(&user.home));
    let mut missing = Vec::new();
    for home in user_home.iter().chain([&old.sealed.home]) {
        let places = PathVariables { workspace: &old.sealed.workspace, home, git_dir: None };
        let held: Vec<_> = old.sealed.lists.iter().chain(&old.added_floor).chain(&missing).collect();
        missing.extend(host.floor_missing_from(&held, &places).map_err(Error::wrap)?);
    }
    if missing.is_empty() {
        return Ok(());
    }
    let mut new = RunRecord::clone(&old);
    new.added_floor.extend(missing);
    Evaluator::in_force(new.with_current_floor()).map_err(Error::wrap)?;
    // The broker holds a run to the new floor in what it does for the run.
    let in_kernel = |record: &RunRecord| {
        let mut sealed = SealedManifest { http: Vec::new(), model: None, ..record.with_current_floor() };
        // A private directory has none of the host's files.
        let is_private = |pattern: &Pattern| pattern.as_literal().is_some_and(|dir| old.sealed.private.contains(&dir));
        for rule in sealed.lists.iter_mut().filter(|list| list.kind.grants()).flat_map(|list| &mut list.rules) {
            rule.patterns.retain(|pattern| !is_private(pattern));
        }
        sealed
    };
    let is_beyond_reach = old.tier == Tier::Landlock
        && find_counterexample(&in_kernel(&old), &in_kernel(&new)).map_err(Error::wrap)?.is_some();
    let has_names = new.added_floor.iter().flat_map(|list| &list.rules).any(|rule| !rule.names.is_empty());
    grants::commit_narrowed(enforcer, new);
    if is_beyond_reach {
        return Err(Error::new("the landlock tier cannot take a right from a live run"));
    }
    if let Some(cgroup_id) = old.cgroup_id.filter(|_| has_names) {
        lock(&enforcer.kernel()?.network).withdraw_all(cgroup_id);
    }
    Ok(())
}
