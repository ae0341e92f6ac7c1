//! Reads the client's input on the runtime's own thread, which saves each request a wake-up.
//!
//! Other processes can share the open file, so it is not made non-blocking. It is read only once it is ready.

use std::io;
use std::os::fd::{AsFd as _, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::unix::pipe::Receiver;

pub(crate) enum Input {
    Stream(Receiver),
    /// A file, which is always ready and which epoll refuses.
    File(OwnedFd),
}

impl Input {
    pub(crate) fn new(fd: OwnedFd) -> io::Result<Self> {
        match Receiver::from_owned_fd_unchecked(fd.try_clone()?) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(Self::File(fd)),
            stream => stream.map(Self::Stream),
        }
    }
}

fn read_if_ready(fd: BorrowedFd<'_>, buffer: &mut ReadBuf<'_>) -> io::Result<()> {
    if poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], PollTimeout::ZERO)? == 0 {
        return Err(io::ErrorKind::WouldBlock.into());
    }
    let len = nix::unistd::read(fd, buffer.initialize_unfilled())?;
    buffer.advance(len);
    Ok(())
}

impl AsyncRead for Input {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let stream = match &*self {
            Self::Stream(stream) => stream,
            Self::File(file) => return Poll::Ready(read_if_ready(file.as_fd(), buffer)),
        };
        loop {
            ready!(stream.poll_read_ready(context))?;
            match stream.try_io(|| read_if_ready(stream.as_fd(), buffer)) {
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
                read => return Poll::Ready(read),
            }
        }
    }
}
