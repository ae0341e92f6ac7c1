//! The messages of `agsh_sys::wire`, sent and received with tokio.

use std::io;
use std::os::fd::{AsFd as _, OwnedFd};

use agsh_sys::socket;
use agsh_sys::wire::{MAX_MESSAGE_BYTES, body_len, buffer_for, decode, encode, retry};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt as _, AsyncWrite, AsyncWriteExt as _};

pub async fn send_async(socket: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    socket.write_all(&encode(message)?).await
}

pub async fn receive_async<T: DeserializeOwned>(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let len = receive_len(socket).await?;
    receive_body(socket, len, usize::MAX).await
}

/// Receives a message and the fds sent with it. The peer must be trusted, since it can briefly fill this process's fd
/// table.
pub async fn receive_with_async<T: DeserializeOwned>(
    socket: &mut tokio::net::UnixStream,
) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut header = [0; 4];
    let receive = || Ok(retry(|| socket::receive(socket.as_fd(), &mut header))?);
    let (got, fds) = socket.async_io(tokio::io::Interest::READABLE, receive).await?;
    socket.read_exact(&mut header[got..]).await?;
    Ok((receive_body(socket, body_len(header, MAX_MESSAGE_BYTES)?, usize::MAX).await?, fds))
}

/// Receives only a message's length, so that the receiver can reserve memory before calling [`receive_body`].
pub async fn receive_len(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<u32> {
    let mut header = [0; 4];
    socket.read_exact(&mut header).await?;
    body_len(header, MAX_MESSAGE_BYTES)
}

/// Receives and decodes a body of `len` bytes, which may contain at most `values` values.
pub async fn receive_body<T: DeserializeOwned>(
    socket: &mut (impl AsyncRead + Unpin),
    len: u32,
    values: usize,
) -> io::Result<T> {
    let mut body = buffer_for(len);
    socket.take(len.into()).read_to_end(&mut body).await?;
    decode(&body, len, values)
}
