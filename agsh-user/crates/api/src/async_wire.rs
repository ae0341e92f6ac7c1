//! The messages of `agsh_sys::wire`, sent and received with tokio.

use std::io;

use agsh_sys::wire::{MAX_MESSAGE_BYTES, body_len, buffer_for, decode, encode};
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
