//! The enforcer's replies to a caller: results, refusals, and heartbeats while it works.

use std::os::fd::AsFd as _;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use agsh_base::error::{Error, Result};
use agsh_ipc::launch::Reply;
use agsh_ipc::refusal::Refusal;
use agsh_sys::wire;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// How often a waiting caller gets a heartbeat. It is well under the `SILENCE_TIMEOUT` after which a caller gives up.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);

/// A reply, and the socket that it passes to the caller, if any.
pub(crate) struct Response {
    pub reply: Reply,
    pub socket: Option<UnixStream>,
}

impl Response {
    pub(crate) fn new(reply: Reply) -> Self {
        Self { reply, socket: None }
    }

    pub(crate) fn with_socket(reply: Reply, socket: UnixStream) -> Self {
        Self { reply, socket: Some(socket) }
    }
}

/// Why a run was not started. In each case its command has not run.
pub(crate) enum NotStarted {
    /// A retry would fail too.
    Refused(String),
    /// A limit was reached, which will lift with time or as other runs end.
    Full(String),
    /// The services are stopping or overloaded, or something changed during the start.
    Unavailable(String),
    /// The broker has stopped responding.
    BrokerSilent,
}

impl From<Error> for NotStarted {
    fn from(error: Error) -> Self {
        Self::Refused(error.to_string())
    }
}

impl From<Refusal> for NotStarted {
    fn from(refusal: Refusal) -> Self {
        Error::from(refusal).into()
    }
}

impl From<NotStarted> for Reply {
    fn from(cause: NotStarted) -> Self {
        match cause {
            NotStarted::Refused(reason) => Self::Refused(reason),
            NotStarted::Full(reason) => Self::Full(reason),
            NotStarted::Unavailable(reason) => Self::Unavailable(reason),
            NotStarted::BrokerSilent => Self::BrokerSilent,
        }
    }
}

/// Sends [`Reply::Heartbeat`] for as long as `work` takes, so that the caller can tell a slow enforcer from one that
/// has stopped.
pub(crate) fn with_heartbeat<T>(caller: &UnixStream, work: impl FnOnce() -> T) -> T {
    let (working, done) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        // If no thread can be started, the work goes on without heartbeats, and the caller gives up only if it is slow.
        let _ = std::thread::Builder::new().spawn_scoped(scope, move || {
            while done.recv_timeout(HEARTBEAT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if wire::send(caller, &Reply::Heartbeat).is_err() {
                    return;
                }
            }
        });
        // The heartbeats stop when this sender is dropped, whether `work` returns or panics.
        let _working = working;
        work()
    })
}

/// Fails if the caller has closed its connection. A request can stay queued in the socket long after its caller has
/// given up, and must then have no effect.
pub(crate) fn check_caller_waits(caller: &UnixStream) -> Result<()> {
    // With no events requested, `poll` reports only a hang-up or an error.
    if poll(&mut [PollFd::new(caller.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1) {
        return Err(Error::new("the caller has given up"));
    }
    Ok(())
}
