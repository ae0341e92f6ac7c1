//! A Unix stream socket for calls and jobs, whose peers mostly take turns.
//!
//! tokio's own also waits for room to write all the time. So each read by the peer wakes it for nothing.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use agsh_sys::{socket, wire};
use nix::errno::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt as _, ReadBuf};
use tokio::net::unix::pipe::{Receiver, Sender};

use crate::async_wire;

/// tokio's types for the ends of a pipe wait for one direction only, and work on any descriptor.
pub struct Socket(Receiver);

impl Socket {
    pub fn new(stream: tokio::net::UnixStream) -> io::Result<Self> {
        Receiver::from_owned_fd_unchecked(stream.into_std()?.into()).map(Self)
    }

    pub async fn connect(path: &std::path::Path) -> io::Result<Self> {
        Self::new(tokio::net::UnixStream::connect(path).await?)
    }

    pub async fn send(&self, message: &(impl Serialize + Sync)) -> io::Result<()> {
        let frame = wire::encode(message)?;
        let mut bytes = frame.as_slice();
        while !bytes.is_empty() {
            match nix::unistd::write(self, bytes) {
                Ok(len) => bytes = &bytes[len..],
                Err(Errno::EAGAIN) => {
                    Sender::from_owned_fd_unchecked(self.as_fd().try_clone_to_owned()?)?.writable().await?;
                }
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    pub async fn receive<T: DeserializeOwned>(mut self: &Self) -> io::Result<T> {
        async_wire::receive_async(&mut self).await
    }

    /// Receives a message and the fds sent with it. The peer must be trusted, since it can briefly fill this process's
    /// fd table.
    pub async fn receive_with<T: DeserializeOwned>(mut self: &Self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut header = [0; 4];
        let (got, fds) = loop {
            self.0.readable().await?;
            match self.0.try_io(|| Ok(wire::retry(|| socket::receive(self.as_fd(), &mut header))?)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                received => break received?,
            }
        };
        self.read_exact(&mut header[got..]).await?;
        let len = wire::body_len(header, wire::MAX_MESSAGE_BYTES)?;
        Ok((async_wire::receive_body(&mut self, len, usize::MAX).await?, fds))
    }

    /// Completes once the peer has closed its end, or has sent something.
    pub async fn hung_up(mut self: &Self) {
        let _ = self.read_u8().await;
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsyncRead for &Socket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            ready!(self.0.poll_read_ready(context))?;
            match self.0.try_read_buf(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return Poll::Ready(read.map(drop)),
            }
        }
    }
}
