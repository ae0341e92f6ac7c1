//! What the enforcer tells a caller besides a result: that it is still at work, and whether a refusal will pass.

use std::os::fd::AsFd as _;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use agsh_base::error::{Error, Result};
use agsh_ipc::launch::Reply;
use agsh_ipc::refusal::Refusal;
use agsh_sys::wire;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// Well under the silence after which a caller gives up.
const HEARTBEAT: Duration = Duration::from_secs(2);

/// Why a run was not started. In each case its command has not run.
pub enum NotStarted {
    Refused(String),
    /// It is at a limit that other runs' ends, or time, will lift.
    Full(String),
    /// The services are stopping or overloaded, or something changed during the start.
    Unavailable(String),
    BrokerSilent,
}

impl From<Error> for NotStarted {
    fn from(error: Error) -> Self {
        let reason = error.to_string();
        Self::Refused(reason)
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

/// Sends [`Reply::Working`] for as long as `work` takes, so that the caller can tell slow work from a stopped enforcer.
pub(crate) fn with_heartbeat<T>(caller: &UnixStream, work: impl FnOnce() -> T) -> T {
    let (working, done) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        // Without a thread, only work that is slow fails.
        let _ = std::thread::Builder::new().spawn_scoped(scope, move || {
            while done.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                if wire::send(caller, &Reply::Working).is_err() {
                    return;
                }
            }
        });
        let _working = working;
        work()
    })
}

/// A request can lie in the socket for long after its caller has given up, and must then have no effect.
pub(crate) fn check_caller_waits(caller: &UnixStream) -> Result<()> {
    // With no events asked for, only a hang-up or an error is reported.
    if poll(&mut [PollFd::new(caller.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1) {
        return Err(Error::new("the caller has given up"));
    }
    Ok(())
}
