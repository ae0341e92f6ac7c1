//! Decides whether a launch may start.
//!
//! The manifest comes from the caller and is not trusted, so the host's floor and ceiling are applied to it again here.

use std::path::PathBuf;

use agsh_base::error::{Context as _, Error, Result};
use agsh_common::run::MAX_RUNS;
use agsh_host::Host;
use agsh_ipc::launch::{Launch, MAX_COMMAND_BYTES};
use agsh_ipc::run::{RunId, Tier};
use agsh_policy::SealedManifest;
use agsh_sys::peer::Peer;
use nix::unistd::{User, geteuid};

use crate::live_runs::LiveRuns;
use crate::replies::NotStarted;
use crate::state::Enforcer;

/// One user may have a quarter of the host's runs, which leaves the rest to other users.
const MAX_RUNS_PER_USER: usize = MAX_RUNS / 4;
/// A run's labels go into every one of its events, so their size is limited.
const MAX_SCOPE_BYTES: usize = 4 << 10;
/// The size limit of the sealed manifest together with the list of what is not enforced. Those and the command must
/// fit in one event of the log.
const MAX_DESCRIPTION_BYTES: usize = 2 << 20;

/// A run's user, as the user database has it.
pub(crate) struct RunUser {
    pub name: String,
    /// The home directory, in which the floor protects credentials.
    pub home: PathBuf,
}

/// Looks up a user. One that has no entry is named by its uid, and has the home directory that `sealed` states.
pub(crate) fn look_up_user(uid: u32, sealed: &SealedManifest) -> Result<RunUser> {
    Ok(match User::from_uid(uid.into()).context("cannot look up the caller")? {
        Some(user) => RunUser { name: user.name, home: user.dir },
        None => RunUser { name: uid.to_string(), home: sealed.home.clone() },
    })
}

/// Checks that `peer` may have runs and that the request is within its size limits, and applies the host's policy to
/// the manifest. Returns the run's user. `parent` is set for a child or an engine, which has its parent's mode.
pub(crate) fn check_launch(
    enforcer: &Enforcer,
    peer: &Peer,
    launch: &mut Launch,
    parent: Option<RunId>,
) -> Result<RunUser> {
    let own_uid = geteuid();
    if peer.uid == 0 || (own_uid.is_root() && peer.uid == enforcer.broker.uid) {
        return Err(Error::new("a run is never root or the broker's user; name another with --user"));
    }
    if !own_uid.is_root() && peer.uid != own_uid.as_raw() {
        return Err(Error::new("these services run without root, and serve only their own user"));
    }
    if launch.command.iter().map(|word| word.len() + 1).sum::<usize>() > MAX_COMMAND_BYTES {
        return Err(Error::new(format!("the command is over {MAX_COMMAND_BYTES} bytes")));
    }
    if launch.scope.iter().map(|(key, value)| key.len() + value.len() + 1).sum::<usize>() > MAX_SCOPE_BYTES {
        return Err(Error::new(format!("the scope is over {MAX_SCOPE_BYTES} bytes")));
    }
    // This is not part of the hash that the log gets.
    if launch.sealed.rights_of_all_sandboxes().any(|sealed| !sealed.restored.is_empty()) {
        return Err(Error::new("only an approval gives back what a switch takes"));
    }
    let user = look_up_user(peer.uid, &launch.sealed)?;
    let host = Host::load(&enforcer.home).map_err(Error::wrap)?;
    host.check_tier(launch.tier == Tier::Bpf).map_err(Error::wrap)?;
    let asked = launch.sealed.observing;
    launch.sealed.observing = match parent {
        Some(parent) => enforcer.record(parent).and_then(|parent| parent.sealed.observing),
        // A manifest that was not sealed for observing lacks guards for it, and so is enforced.
        None => asked.and(host.choose_mode(asked, launch.tier == Tier::Bpf).map_err(Error::wrap)?),
    };
    host.apply_host_policy(&mut launch.sealed, &user.home, &enforcer.home).map_err(Error::wrap)?;
    Ok(user)
}

/// Adds the host's floor and guards to `sealed`, and refuses it if it is above the ceiling. The host's policy is read
/// anew each time, so a change to it needs no restart.
pub(crate) fn apply_floor_and_ceiling(enforcer: &Enforcer, sealed: &mut SealedManifest, user: &RunUser) -> Result<()> {
    let host = Host::load(&enforcer.home).map_err(Error::wrap)?;
    host.apply_host_policy(sealed, &user.home, &enforcer.home).map_err(Error::wrap)
}

/// Checks that `new_runs` more runs of the user `uid` stay within the limits on live runs.
pub(crate) fn check_run_count(live: &LiveRuns, uid: u32, new_runs: usize) -> Result<(), NotStarted> {
    let own = live.values().filter(|run| run.uid == uid).count();
    if live.len() + new_runs > MAX_RUNS || own + new_runs > MAX_RUNS_PER_USER {
        return Err(NotStarted::Full(format!(
            "too many live runs: a user may have {MAX_RUNS_PER_USER}, and the host {MAX_RUNS}"
        )));
    }
    Ok(())
}

/// Checks that the run's start fits in one event of the log. `packed_bytes` is the size of `sealed` on the wire.
pub(crate) fn check_description_size(
    sealed: &SealedManifest,
    packed_bytes: usize,
    not_enforced: &[String],
) -> Result<()> {
    let gap_bytes = not_enforced.iter().map(String::len).sum::<usize>();
    // The wire encoding has everything that the canonical form has, so a small manifest passes without the cost of
    // building that form.
    if packed_bytes + gap_bytes <= MAX_DESCRIPTION_BYTES / 16 {
        return Ok(());
    }
    if sealed.canonical().len() + gap_bytes > MAX_DESCRIPTION_BYTES {
        return Err(Error::new(format!("the sealed manifest is over {MAX_DESCRIPTION_BYTES} bytes, too large to log")));
    }
    Ok(())
}
