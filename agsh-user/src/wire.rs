//! How agsh's own processes talk: each message is JSON behind a four-byte length, on a Unix socket.

use std::io::{self, ErrorKind, IoSlice, Read as _, Write as _};
use std::os::fd::{AsFd as _, AsRawFd as _, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt as _, AsyncWrite, AsyncWriteExt as _};

/// The longest message. It holds the largest file that a verb writes, even if every byte is escaped.
pub const MAX_MESSAGE_BYTES: usize = 32 << 20;

fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; 4];
    serde_json::to_writer(&mut frame, message)?;
    let len = checked_len(frame.len() - 4)?;
    frame[..4].copy_from_slice(&len.to_le_bytes());
    Ok(frame)
}

fn checked_len(len: usize) -> io::Result<u32> {
    u32::try_from(len).ok().filter(|_| len <= MAX_MESSAGE_BYTES).ok_or_else(|| {
        io::Error::new(
            ErrorKind::InvalidData,
            format!("a message of {len} bytes is over the limit of {MAX_MESSAGE_BYTES}"),
        )
    })
}

fn body_len(header: [u8; 4]) -> io::Result<u64> {
    checked_len(u32::from_le_bytes(header) as usize).map(u64::from)
}

fn decode<T: DeserializeOwned>(body: &[u8], len: u64) -> io::Result<T> {
    if (body.len() as u64) < len {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    serde_json::from_slice(body).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
}

pub fn send(socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    send_with(socket, message, &[])
}

pub fn send_with(mut socket: &UnixStream, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let frame = encode(message)?;
    let fds: Vec<_> = fds.iter().map(|fd| fd.as_raw_fd()).collect();
    let rights = [ControlMessage::ScmRights(&fds)];
    let control = if fds.is_empty() { &[][..] } else { &rights };
    let sent =
        retry(|| sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(&frame)], control, MsgFlags::MSG_NOSIGNAL, None))?;
    socket.write_all(&frame[sent..])
}

/// Fails with [`ErrorKind::UnexpectedEof`] once the peer is gone.
pub fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<T> {
    receive_with(socket).map(|(message, _)| message)
}

pub fn receive_with<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut header = [0; 4];
    let (got, fds) = retry(|| crate::sys::socket::receive(socket.as_fd(), &mut header))?;
    socket.read_exact(&mut header[got..])?;
    // The buffer grows with what arrives, so a bare length costs the receiver nothing.
    let (len, mut body) = (body_len(header)?, Vec::new());
    socket.take(len).read_to_end(&mut body)?;
    Ok((decode(&body, len)?, fds))
}

pub async fn send_async(socket: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    socket.write_all(&encode(message)?).await
}

pub async fn receive_async<T: DeserializeOwned>(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let mut header = [0; 4];
    socket.read_exact(&mut header).await?;
    let (len, mut body) = (body_len(header)?, Vec::new());
    socket.take(len).read_to_end(&mut body).await?;
    decode(&body, len)
}

/// Repeats a call that a signal interrupted.
pub fn retry<T>(mut call: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
    loop {
        match call() {
            Err(Errno::EINTR) => {}
            result => return result,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_arrives_with_its_descriptors() {
        let (near, far) = UnixStream::pair().unwrap();
        let (mut reader, writer) = io::pipe().unwrap();
        send_with(&near, &"hello", &[writer.as_fd()]).unwrap();
        let (message, mut fds) = receive_with::<String>(&far).unwrap();
        assert_eq!(message, "hello");
        std::fs::File::from(fds.remove(0)).write_all(b"x").unwrap();
        assert_eq!(reader.read(&mut [0; 2]).unwrap(), 1);
    }

    #[test]
    fn a_length_over_the_limit_is_refused_before_its_body_arrives() {
        let (mut near, far) = UnixStream::pair().unwrap();
        near.write_all(&u32::MAX.to_le_bytes()).unwrap();
        assert_eq!(receive::<String>(&far).unwrap_err().kind(), ErrorKind::InvalidData);
    }

    #[test]
    fn a_cut_message_is_the_end_of_the_stream() {
        let (mut near, far) = UnixStream::pair().unwrap();
        near.write_all(&encode(&12345).unwrap()[..6]).unwrap();
        drop(near);
        assert_eq!(receive::<u32>(&far).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }
}
