//! The worker's end of the socket to the recorder of changes, which is a thread of the run's caller.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use agsh_base::sync::lock;
use agsh_jobs::changes::{Reply, ToRecorder};
use agsh_jobs::job::Failure;
use agsh_sys::wire;

pub(crate) struct RecorderLink {
    socket: Mutex<UnixStream>,
    /// Set once the caller has closed its end, as it does at once if it records nothing.
    is_closed: AtomicBool,
}

impl RecorderLink {
    /// Also returns the caller's end.
    pub(crate) fn new() -> io::Result<(Self, UnixStream)> {
        let (socket, callers_end) = UnixStream::pair()?;
        Ok((Self { socket: Mutex::new(socket), is_closed: AtomicBool::new(false) }, callers_end))
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    /// Waits for the answer with no timeout. A checkpoint may have much to copy, and the run ends with its caller.
    pub(crate) fn ask(&self, message: &ToRecorder, fds: &[BorrowedFd<'_>]) -> Result<Reply, Failure> {
        let socket = lock(&self.socket);
        let reply =
            wire::send_with(&socket, message, fds).and_then(|()| wire::receive::<Result<Reply, String>>(&socket));
        let Ok(reply) = reply else {
            self.is_closed.store(true, Ordering::Relaxed);
            return Err(Failure::new("this run's changes are not being recorded"));
        };
        reply.map_err(Failure::new)
    }
}
