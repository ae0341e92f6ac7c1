//! Builds the sandbox from the inside, in the process that then becomes the run's worker.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use agsh_base::error::{Context as _, Error, Result};
use agsh_common::run::CANARY_ERRNO;
use agsh_ipc::capacity;
use agsh_ipc::ending::{Ending, record_ending};
use agsh_ipc::run::Tier;
use agsh_ipc::setup::{FdLayout, Prepared, Setup, WorkerFds};
use agsh_sys::{attempts, usage, wire};
use nix::errno::Errno;
use nix::sys::prctl;

use crate::handles::{Gateway, WorkerHandles};
use crate::parent::Parent;
use crate::seccomp::{self, Filters};
use crate::{landlock, mounts};

/// Returns only once this process is confined, and has seen that it is. The enforcer hears of any failure.
pub fn enter(line: &UnixStream, filters: &Filters) -> Result<WorkerHandles> {
    let entered = build(line, filters);
    wire::send(line, &entered.as_ref().map(drop).map_err(ToString::to_string))
        .context("cannot report to the enforcer")?;
    entered
}

fn build(line: &UnixStream, filters: &Filters) -> Result<WorkerHandles> {
    let ((setup, layout), fds) =
        wire::receive_with::<(Setup, FdLayout)>(line).context("cannot read the run's set-up")?;
    let WorkerFds { control, listener, ending, parent, gateway } = WorkerFds::restore(layout, fds)?;
    prctl::set_name(c"agsh-worker").context("cannot name the worker")?;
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
    let terminal = setup
        .terminal
        .then(|| nix::pty::openpty(None, None))
        .transpose()
        .context("cannot open a terminal for the run")?;
    let processes = usage::open().context("cannot open /proc")?;
    let not_enforced = plan.as_ref().map(|plan| plan.not_enforced.clone()).unwrap_or_default();
    let prepared = Prepared { mountinfo: mountinfo.into(), not_enforced };
    let fds: Vec<_> = private_directories.iter().map(AsFd::as_fd).collect();
    wire::send_with(line, &Ok::<_, String>(prepared), &fds).context("cannot report to the enforcer")?;

    // Keeps set-uid programs and file capabilities from giving anything back.
    prctl::set_no_new_privs().context("cannot set no_new_privs")?;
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
    wire::receive::<()>(line)
        .inspect_err(|_| record_ending(&ending, Ending::NEVER_BEGUN))
        .context("cannot wait for the run's table")?;
    if setup.tier == Tier::Bpf && attempts::unspecified_socket().err() != Some(Errno::from_raw(CANARY_ERRNO)) {
        return Err(Error::new("agsh's hooks did not act on this run, so it was not started; run `sudo agsh doctor`"));
    }
    let Setup { run, rules, tier, .. } = setup;
    Ok(WorkerHandles {
        run,
        rules: rules.into(),
        tier,
        control,
        listener,
        ending,
        terminal,
        processes: Some(processes),
        duties,
        stopped_calls,
        supervisor_filter,
        unmounted_root,
        covered,
        gateway: gateway.map(|fds| Gateway { desk: fds.listener, sockets: fds.sockets }),
        parent: parent.map(|fds| Parent { worker: fds.worker, ending: fds.ending }),
    })
}
