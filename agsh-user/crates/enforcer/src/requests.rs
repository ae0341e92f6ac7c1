//! Accepts requests on the launch socket and the spawn socket, and serves each on a thread of its own.
//!
//! Any local user can connect. The caller's identity comes from the kernel, for the caller's own connection, and never
//! from the request. That identity also decides what may be asked: a process inside a run can only ask for a child.

use std::collections::BTreeMap;
use std::os::fd::AsFd as _;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agsh_base::error::{Context as _, Error, Result};
use agsh_base::sync::lock;
use agsh_bpf::{attachment, self_test};
use agsh_ipc::capacity::Capacity;
use agsh_ipc::check::Check;
use agsh_ipc::host_checks;
use agsh_ipc::launch::{Attempt, Reply, Request, Spawn, StoredLaunchAction};
use agsh_ipc::refusal::Refusal;
use agsh_ipc::run::{RunId, RunRecord};
use agsh_sys::peer::Peer;
use agsh_sys::wire;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{getsockopt, sockopt};

use crate::launch::{self, Caller};
use crate::notice::Notice;
use crate::replies::{NotStarted, Response, check_caller_waits, with_heartbeat};
use crate::state::Enforcer;
use crate::{caller_view, children, refusals, stored_launches, user_helpers};

/// How many of one user's requests are served at once. Each takes a thread.
const MAX_REQUESTS_PER_USER: usize = 256;
/// The size limit of a request, which bounds the memory that a caller can make this process hold.
const MAX_REQUEST_BYTES: usize = 4 << 20;
/// The size limit of a request from a run. It is lower, since a run sends a manifest's text and not its sealed form.
const MAX_SPAWN_BYTES: usize = 1 << 20;
/// How long one read from a caller, or one write to it, may block.
const CALLER_TIMEOUT: Duration = Duration::from_secs(30);
/// How long to wait after `accept` fails, which it mostly does for lack of descriptors.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Accepts connections for as long as the process lives.
pub(crate) fn accept(enforcer: &Arc<Enforcer>, listener: &UnixListener) {
    // Each request holds a clone of its user's `Arc`, so the reference count is the number of requests plus one.
    let mut requests_by_user: BTreeMap<u32, Arc<()>> = BTreeMap::new();
    loop {
        let _ = poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
        // A connection is accepted and counted under one lock. So a caller that arrives while idle services are exiting
        // stays in the listener's queue, for the services that systemd starts next.
        let requests = lock(&enforcer.requests);
        let global_slot = Arc::clone(&requests);
        let accepted = listener.accept();
        drop(requests);
        let Ok((connection, _)) = accepted else {
            std::thread::sleep(ACCEPT_RETRY_DELAY);
            continue;
        };

        let Ok(credentials) = getsockopt(&connection, sockopt::PeerCredentials) else { continue };
        requests_by_user.retain(|_, requests| Arc::strong_count(requests) > 1);
        let user_slot = Arc::clone(requests_by_user.entry(credentials.uid()).or_default());
        if Arc::strong_count(&user_slot) > MAX_REQUESTS_PER_USER + 1 {
            let _ = wire::send(&connection, &Reply::Full(format!("over {MAX_REQUESTS_PER_USER} requests at once")));
            continue;
        }
        let enforcer = Arc::clone(enforcer);
        // If no thread can be started, the caller sees its connection close.
        let _ = std::thread::Builder::new().spawn(move || {
            serve(&enforcer, &Arc::new(Mutex::new(connection)));
            drop(user_slot);
            drop(global_slot);
        });
    }
}

/// Serves the one request of a connection. The connection stays locked until every reply has been sent, so that the
/// [`Reply::Ended`] of a run that ends at once cannot overtake them.
fn serve(enforcer: &Enforcer, shared: &Arc<Mutex<UnixStream>>) {
    let connection = lock(shared);
    let responses = match with_heartbeat(&connection, || handle(enforcer, &connection, shared)) {
        Ok(responses) => responses,
        Err(reason) => vec![Response::new(reason.into())],
    };
    for Response { reply, socket } in responses {
        let fd = socket.as_ref().map(UnixStream::as_fd);
        let _ = wire::send_with(&connection, &reply, fd.as_slice());
    }
}

fn handle(
    enforcer: &Enforcer,
    connection: &UnixStream,
    shared: &Arc<Mutex<UnixStream>>,
) -> Result<Vec<Response>, NotStarted> {
    connection.set_read_timeout(Some(CALLER_TIMEOUT)).context("cannot set a timeout")?;
    connection.set_write_timeout(Some(CALLER_TIMEOUT)).context("cannot set a timeout")?;
    enforcer.ready.wait();
    let caller = Caller { peer: Peer::of(connection.as_fd())?, connection, shared };
    let peer = &caller.peer;
    let parent = lock(&enforcer.live).values().find(|run| run.uid == peer.uid && run.contains_process(peer)).cloned();
    if let Some(parent) = parent {
        return handle_from_run(enforcer, &caller, parent);
    }
    // The caller is in a run's cgroup, but that run is not one of these services' live runs.
    if peer.sandbox_name().is_some() {
        return Err(Error::new("a process inside a run cannot start another").into());
    }
    handle_from_host(enforcer, &caller)
}

fn handle_from_run(
    enforcer: &Enforcer,
    caller: &Caller<'_>,
    parent: Arc<RunRecord>,
) -> Result<Vec<Response>, NotStarted> {
    // This check comes before any read, so that a run without the verb cannot reach root's parser.
    children::check_may_spawn(&parent)?;
    let spawn: Spawn = wire::receive_at_most(caller.connection, MAX_SPAWN_BYTES).context("cannot read the request")?;
    check_caller_waits(caller.connection)?;
    log_if_refused(enforcer, caller, Some(parent.id), Attempt::new(&spawn.command, &spawn.workspace), || {
        let (launch, parent) = children::prepare(enforcer, &caller.peer, parent, spawn)?;
        launch::start_all_sandboxes(enforcer, caller, launch, Some(parent))
    })
}

fn log_if_refused(
    enforcer: &Enforcer,
    caller: &Caller<'_>,
    parent: Option<RunId>,
    attempt: Attempt,
    start: impl FnOnce() -> Result<Vec<Response>, NotStarted>,
) -> Result<Vec<Response>, NotStarted> {
    let started = start();
    if let Err(NotStarted::Refused(reason)) = &started {
        enforcer.notify(Notice::Refused(refusals::describe(caller.peer.uid, parent, attempt, reason, false)));
    }
    started
}

fn handle_from_host(enforcer: &Enforcer, caller: &Caller<'_>) -> Result<Vec<Response>, NotStarted> {
    let peer = &caller.peer;
    let request = wire::receive_at_most(caller.connection, MAX_REQUEST_BYTES).context("cannot read the request")?;
    // A stored launch is deleted even if the broker has stopped waiting, since its trigger is already gone.
    if !matches!(request, Request::StoredLaunch { action: StoredLaunchAction::Drop, .. }) {
        check_caller_waits(caller.connection)?;
    }
    match request {
        Request::Check => Ok(vec![Response::new(Reply::Checked(check_host(enforcer)))]),
        Request::Store(stored) => {
            caller_view::check(peer, &stored.launch.sealed)?;
            let id = stored_launches::store(enforcer, peer, *stored)?;
            Ok(vec![Response::new(Reply::Stored(id))])
        }
        Request::StoredLaunch { uid, id, action } => Ok(vec![stored_launches::serve(enforcer, peer, uid, id, action)?]),
        Request::ReadChanges { uid } => Ok(vec![user_helpers::start_changes_reader(enforcer, peer, uid)?]),
        Request::Launch(launch) => {
            log_if_refused(enforcer, caller, None, Attempt::new(&launch.command, &launch.sealed.workspace), || {
                caller_view::check(peer, &launch.sealed)?;
                launch::start_all_sandboxes(enforcer, caller, *launch, None)
            })
        }
        Request::ReportRefusal { attempt, reason } => {
            let attempt = Attempt::new(&attempt.command, attempt.workspace.as_ref());
            enforcer.notify(Notice::Refused(refusals::describe(peer.uid, None, attempt, &reason, true)));
            Ok(vec![Response::new(Reply::Done)])
        }
    }
}

/// Runs the checks of `agsh doctor`.
fn check_host(enforcer: &Enforcer) -> Vec<Check> {
    let mut checks = host_checks::checks_of_services();
    if checks.iter().any(|check| !check.ok) {
        return checks;
    }
    match check_programs(enforcer) {
        Ok(more) => checks.extend(more),
        Err(Refusal(failures)) => {
            // A failure replaces a check of the same name that passed.
            checks.retain(|check| failures.iter().all(|failure| failure.name != check.name));
            checks.extend(failures);
        }
    }
    checks
}

/// Loads the BPF programs if they are not loaded yet, and tests them again.
fn check_programs(enforcer: &Enforcer) -> Result<Vec<Check>, Refusal> {
    let kernel = enforcer.reliable_kernel()?;
    let mut checks =
        vec![kernel.describe_limits(Capacity::of_host()?.within_container()), attachment::describe(kernel.attachment)];
    checks.extend(kernel.describe_slow_walk());
    checks.extend(self_test::run(&kernel)?.checks);
    Ok(checks)
}
