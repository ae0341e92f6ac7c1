//! Builds the sandbox from the inside, in the process that then becomes the run's worker.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use agsh_base::error::{Context as _, Error, Result};
use agsh_common::run::CANARY_ERRNO;
use agsh_ipc::capacity;
use agsh_ipc::ending::{Ending, record_ending};
use agsh_ipc::refusal::HOOKS_DID_NOT_ACT;
use agsh_ipc::run::Tier;
use agsh_ipc::setup::{FdLayout, Prepared, Setup, WorkerFds};
use agsh_sys::{attempts, usage, wire};
use nix::errno::Errno;
use nix::pty::openpty;
use nix::sys::prctl;

use crate::handles::{Covered, Gateway, WorkerHandles};
use crate::landlock::PreparedLandlock;
use crate::parent::Parent;
use crate::seccomp::{self, Filters};
use crate::{mounts, programs};

/// Confines this process as the enforcer instructs, and reports the outcome to it. On success the process is confined,
/// and the run's start is in the log.
pub fn enter(enforcer: &UnixStream, filters: &Filters) -> Result<WorkerHandles> {
    let result = build(enforcer, filters);
    let report = match &result {
        Ok(_) => Ok(()),
        Err(error) => Err(error.to_string()),
    };
    wire::send(enforcer, &report).context("cannot report to the enforcer")?;
    result
}

fn build(enforcer: &UnixStream, filters: &Filters) -> Result<WorkerHandles> {
    let ((setup, layout), fds) =
        wire::receive_with::<(Setup, FdLayout)>(enforcer).context("cannot read the run's set-up")?;
    let WorkerFds { control, listener, ending, parent, gateway } = WorkerFds::restore(layout, fds)?;
    prctl::set_name(c"agsh-worker").context("cannot name the worker")?;
    capacity::volunteer_for_oom_killer();

    let watches_programs = programs::prepare(&setup)?;

    // Make the run's mounts and become its user. Nothing after this runs as root.
    let View { mountinfo, private_directories, covered, unmounted_root, landlock } = match setup.tier {
        Tier::Bpf => prepare_bpf_tier(&setup)?,
        Tier::Landlock => prepare_landlock_tier(&setup)?,
    };

    // Open what the worker needs and the manifest need not grant, before any rule applies. The pty is opened as the
    // user, who must own it.
    let terminal =
        if setup.terminal { Some(openpty(None, None).context("cannot open a terminal for the run")?) } else { None };
    let processes = usage::open().context("cannot open /proc")?;

    // Report the mounts. The enforcer compiles the run's table for them while this process goes on.
    let not_enforced = landlock.as_ref().map(|landlock| landlock.not_enforced.clone()).unwrap_or_default();
    let prepared = Prepared { mountinfo: mountinfo.into(), not_enforced };
    let fds: Vec<_> = private_directories.iter().map(AsFd::as_fd).collect();
    wire::send_with(enforcer, &Ok::<_, String>(prepared), &fds).context("cannot report to the enforcer")?;

    // Keep set-user-ID programs and file capabilities from giving privileges back, and then install the filters.
    prctl::set_no_new_privs().context("cannot set no_new_privs")?;
    // Without a mount namespace, no read-only mount keeps git from writing the vetted files itself, so intercepting its
    // calls would gain nothing.
    let vets_git = setup.rules.has_vetted && (landlock.is_none() || unmounted_root.is_some());
    let mut supervisor_filter = None;
    let mut seccomp_listener = None;
    if let Some(landlock) = &landlock {
        supervisor_filter = landlock.seccomp.supervisor_filter()?;
        filters.install_for_landlock(landlock.seccomp)?;
        if vets_git || !setup.rules.programs.is_empty() {
            seccomp_listener = filters.install(true)?;
        }
    } else {
        seccomp_listener = filters.install(vets_git || !setup.rules.programs.is_empty())?;
    }
    if watches_programs {
        programs::finish(&setup, seccomp_listener.is_some())?;
    }
    if setup.filters_user_namespaces {
        seccomp::refuse_user_namespaces()?;
    }
    let landlock_handles = landlock.map(PreparedLandlock::enter).transpose()?;

    // Wait until the enforcer has installed the table and the start is in the log. If the enforcer dies first, the
    // read fails and no program runs.
    if let Err(error) = wire::receive::<()>(enforcer) {
        record_ending(&ending, Ending::NEVER_STARTED);
        return Err(error).context("cannot wait for the run's table");
    }
    if setup.tier == Tier::Bpf {
        check_hooks_deny()?;
    }

    Ok(WorkerHandles {
        run: setup.run,
        rules: setup.rules.into(),
        tier: setup.tier,
        control,
        listener,
        ending,
        terminal,
        processes: Some(processes),
        landlock_handles,
        seccomp_listener,
        vets_git,
        watches_programs,
        supervisor_filter,
        unmounted_root,
        covered,
        gateway: gateway.map(|fds| Gateway { listener: fds.listener, sockets: fds.sockets }),
        parent: parent.map(|fds| Parent { worker: fds.worker, ending: fds.ending }),
    })
}

/// The run's view of the file system, once its mounts are in place.
struct View {
    mountinfo: Vec<u8>,
    private_directories: Vec<OwnedFd>,
    covered: Vec<Covered>,
    /// Set in the Landlock tier, if the run has a mount namespace.
    unmounted_root: Option<OwnedFd>,
    /// Set in the Landlock tier.
    landlock: Option<PreparedLandlock>,
}

/// Makes the mounts as root, in the namespaces that this process was created in, and then becomes the user.
fn prepare_bpf_tier(setup: &Setup) -> Result<View> {
    let (private_directories, covered) = mounts::arrange(setup)?;
    let mountinfo = mounts::read_mountinfo()?;
    setup.account.assume()?;
    Ok(View { mountinfo, private_directories, covered, unmounted_root: None, landlock: None })
}

/// Becomes the user, and then makes the mounts in a user namespace, if this host allows one.
fn prepare_landlock_tier(setup: &Setup) -> Result<View> {
    // These are the host's mounts. This tier has no table that would need the run's own.
    let mountinfo = mounts::read_mountinfo()?;
    let root = mounts::open_no_symlinks("/".as_ref())?;
    let namespace = setup.account.assume_in_namespaces()?;
    let unmounted_root = namespace.is_ok().then_some(root);
    let mut landlock = PreparedLandlock::new(setup, namespace)?;
    Ok(View {
        mountinfo,
        private_directories: landlock.shared_memory.take().into_iter().collect(),
        covered: std::mem::take(&mut landlock.covered),
        unmounted_root,
        landlock: Some(landlock),
    })
}

/// Makes a call that only agsh's hooks fail with [`CANARY_ERRNO`]. The kernel can stop running a program without any
/// error, so each run checks for itself before it starts anything.
fn check_hooks_deny() -> Result<()> {
    if attempts::unspecified_socket().err() != Some(Errno::from_raw(CANARY_ERRNO)) {
        return Err(Error::new(HOOKS_DID_NOT_ACT));
    }
    Ok(())
}
