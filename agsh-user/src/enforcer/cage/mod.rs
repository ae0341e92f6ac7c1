//! Builds the cage from the inside, in the process that then becomes the run's worker.

mod landlock;
mod landlock_covers;
mod landlock_gaps;
pub mod landlock_holds;
mod landlock_mounts;
pub(super) mod landlock_net;
mod landlock_paths;
mod mounts;
mod seccomp;
mod stand_ins;

use std::ffi::CString;
use std::net::SocketAddrV4;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use agsh_common::run::CANARY_ERRNO;
use nix::errno::Errno;
use nix::sys::prctl;
use nix::unistd::{Gid, Uid, User, geteuid, getgrouplist, setfsuid, setgroups, setresgid, setresuid};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub use self::seccomp::Filters;
use super::capacity::{self, Capacity};
use super::messages::{RunId, Tier};
use crate::error::{Doing as _, Error, Result};
use crate::os::peer::Peer;
use crate::sys::namespace::OwnIds;
use crate::worker::messages::Ending;
use crate::worker::{Gateway, Inheritance, Parent, Rules, record_ending};
use crate::{sys, wire};

/// Comes with the line to the caller, the listener for the broker, the ending file, and then, if there are
/// any, a [`Parent`] and a [`Gateway`].
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub run: RunId,
    pub account: Account,
    pub rules: Rules,
    /// As in the sealed manifest.
    pub private: Vec<PathBuf>,
    pub kept: Vec<PathBuf>,
    /// The host's.
    pub capacity: Capacity,
    pub tier: Tier,
    /// For a kernel on which no hook was seen to deny them.
    pub filters_user_namespaces: bool,
    pub terminal: bool,
    pub is_child: bool,
    pub gateway: Option<SocketAddrV4>,
}

/// Comes with a descriptor of each private directory that is a tmpfs.
#[derive(Serialize, Deserialize)]
pub struct Prepared {
    /// The run's `/proc/self/mountinfo`.
    pub mountinfo: ByteBuf,
    pub not_enforced: Vec<String>,
}

/// Returns only once this process is confined, and has seen that it is. The enforcer hears of any failure.
pub fn enter(line: &UnixStream, filters: &Filters) -> Result<Inheritance> {
    let entered = build(line, filters);
    wire::send(line, &entered.as_ref().map(drop).map_err(ToString::to_string)).doing("report to the enforcer")?;
    entered
}

fn build(line: &UnixStream, filters: &Filters) -> Result<Inheritance> {
    let (setup, mut fds) = wire::receive_with::<Setup>(line).doing("read the run's set-up")?;
    let mut rest = fds.split_off(fds.len().min(3)).into_iter();
    let parent = setup.is_child.then(|| Some(Parent { worker: rest.next()?, ending: rest.next()?.into() })).flatten();
    let gateway = rest.next().map(|desk| Gateway { desk: desk.into(), sockets: rest.collect() });
    let [control, listener, ending] = fds.try_into().map_err(|_| Error("the set-up lacks a descriptor".into()))?;
    prctl::set_name(c"agsh-worker").doing("name the worker")?;
    capacity::volunteer_for_oom_killer();

    let mut private_directories = Vec::new();
    let covered;
    let mountinfo;
    let mut unmounted_root = None;
    let mut plan = None;
    match setup.tier {
        Tier::Bpf => {
            (private_directories, covered) = mounts::arrange(&setup)?;
            mountinfo = mounts::list()?;
            setup.account.assume()?;
        }
        Tier::Landlock => {
            // The host's, since no table is compiled for this tier's own.
            mountinfo = mounts::list()?;
            let root = mounts::open_real("/".as_ref())?;
            let namespace = setup.account.assume_in_namespaces()?;
            unmounted_root = namespace.is_ok().then_some(root);
            let plan = plan.insert(landlock::Plan::new(&setup, namespace)?);
            private_directories.extend(plan.shared_memory.take());
            covered = std::mem::take(&mut plan.covered);
        }
    }
    // Made as the user, who must own it, and before any rule applies, since the manifest need not grant it.
    let terminal =
        setup.terminal.then(|| nix::pty::openpty(None, None)).transpose().doing("open a terminal for the run")?;
    let processes = crate::os::usage::open().doing("open /proc")?;
    let not_enforced = plan.as_ref().map(|plan| plan.not_enforced.clone()).unwrap_or_default();
    let prepared = Prepared { mountinfo: mountinfo.into(), not_enforced };
    let fds: Vec<_> = private_directories.iter().map(AsFd::as_fd).collect();
    wire::send_with(line, &Ok::<_, String>(prepared), &fds).doing("report to the enforcer")?;

    // Keeps set-uid programs and file capabilities from giving anything back.
    prctl::set_no_new_privs().doing("set no_new_privs")?;
    let supervisor_filter = plan.as_ref().map(|plan| plan.unhooked.for_supervisor()).transpose()?.flatten();
    let stopped_calls = match &plan {
        Some(plan) => {
            plan.unhooked.install()?;
            // Without mounts the kernel lets git write the vetted files itself.
            if unmounted_root.is_some() && setup.rules.has_vetted { filters.install(true)? } else { None }
        }
        None => filters.install(setup.rules.has_vetted)?,
    };
    if setup.filters_user_namespaces {
        seccomp::refuse_user_namespaces()?;
    }
    let duties = plan.map(landlock::Plan::enter).transpose()?;

    // The enforcer installs the table and logs the start. If it dies first, this fails and nothing runs.
    let ending = ending.into();
    wire::receive::<()>(line)
        .inspect_err(|_| record_ending(&ending, Ending::NEVER_BEGUN))
        .doing("wait for the run's table")?;
    if setup.tier == Tier::Bpf && sys::attempts::unspecified_socket().err() != Some(Errno::from_raw(CANARY_ERRNO)) {
        return Err(Error(
            "agsh's hooks did not act on this run, so it was not started; run `sudo agsh doctor`".into(),
        ));
    }
    let Setup { run, rules, tier, .. } = setup;
    Ok(Inheritance {
        run,
        rules: rules.into(),
        tier,
        control: control.into(),
        listener: listener.into(),
        ending,
        terminal,
        processes: Some(processes),
        duties,
        stopped_calls,
        supervisor_filter,
        unmounted_root,
        covered,
        gateway,
        parent,
    })
}

/// Whom a run is for, as the kernel gave it for the caller's connection.
#[derive(Serialize, Deserialize)]
pub struct Account {
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
}

impl Account {
    pub fn of(peer: &Peer) -> Self {
        Self { uid: peer.uid, gid: peer.gid, groups: peer.groups.clone() }
    }

    fn groups(&self) -> Vec<Gid> {
        self.groups.iter().copied().map(Gid::from_raw).collect()
    }

    /// For an account that was stored: it keeps only the groups that its user is still in.
    pub fn leave_former_groups(&mut self) -> Result<()> {
        let Some(user) = User::from_uid(self.uid.into()).doing("look up the user")? else { return Ok(()) };
        let present = getgrouplist(&CString::new(user.name).doing("name the user")?, user.gid)
            .doing("look up the user's groups")?;
        self.groups.retain(|&group| present.contains(&group.into()));
        if !present.contains(&self.gid.into()) {
            self.gid = user.gid.as_raw();
        }
        Ok(())
    }

    /// Switches permanently to this account's uid, gid and groups, and drops all capabilities.
    pub fn assume(&self) -> Result<()> {
        if geteuid().is_root() {
            self.leave_root(self.uid.into())?;
        }
        make_undumpable()
    }

    /// As [`Self::assume`], but ends in a new user and mount namespace, with every capability in it. The inner error
    /// is why this host allows none, and the process then has no capability.
    fn assume_in_namespaces(&self) -> Result<nix::Result<()>> {
        let was_root = geteuid().is_root();
        if was_root {
            // A process that has changed its uid is not dumpable, so its id maps belong to root. Making it dumpable
            // would let the user trace it. It keeps root as its uid for files instead, until the maps are written.
            self.leave_root(Uid::from_raw(0))?;
            make_undumpable()?;
            setfsuid(Uid::from_raw(0));
        }
        let ids = OwnIds::now();
        let namespace = ids.probe();
        if namespace.is_ok() {
            ids.enter().doing("enter a user namespace")?;
        }
        if was_root {
            let uid = self.uid.into();
            setresuid(uid, uid, uid).doing("set the run's user")?;
        }
        make_undumpable()?;
        Ok(namespace)
    }

    fn leave_root(&self, saved_uid: Uid) -> Result<()> {
        let (uid, gid) = (self.uid.into(), self.gid.into());
        // These three need capabilities, which the change of uid then clears.
        sys::process::drop_bounding_capabilities().doing("empty the capability bounding set")?;
        setgroups(&self.groups()).doing("set the run's groups")?;
        setresgid(gid, gid, gid).doing("set the run's group")?;
        setresuid(uid, uid, saved_uid).doing("set the run's user")
    }
}

/// The run has the same uid. This keeps it out of this process's memory and descriptors.
fn make_undumpable() -> Result<()> {
    prctl::set_dumpable(false).doing("make the process undumpable")
}
