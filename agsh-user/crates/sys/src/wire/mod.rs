//! The wire format between agsh's processes. Each message is a four-byte little-endian length followed by a MessagePack
//! body, on a Unix socket.
//!
//! Fields are encoded by name, because a worker keeps running while the services are upgraded.

pub mod count;

use std::io::{self, ErrorKind, IoSlice, Read as _, Write as _};
use std::os::fd::{AsFd as _, AsRawFd as _, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::socket;

/// The maximum size of a message. It fits the largest call that an MCP client can make, and the largest result.
pub const MAX_MESSAGE_BYTES: usize = 32 << 20;
/// The maximum nesting of lists and maps. It equals the JSON parser's limit, so any message can be converted to JSON.
const MAX_DEPTH: usize = 128;
/// The maximum number of values in a message that the enforcer accepts from a caller.
pub const MAX_VALUES: usize = 1 << 20;

/// Serializes `value` as MessagePack, without a length prefix.
pub fn pack(value: &impl Serialize) -> io::Result<Vec<u8>> {
    pack_after(&[], value)
}

fn pack_after(header: &[u8], value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut packed = Packed(Vec::new());
    packed.write_all(header)?;
    rmp_serde::encode::write_named(&mut packed, value).map_err(io::Error::other)?;
    Ok(packed.0)
}

/// An output buffer that reserves spare room whenever it grows. Most messages are a few small fields around one large
/// one. A plain `Vec` would reallocate several times for the first fields and double for the last, and the services'
/// allocator must wipe each block that is left behind.
struct Packed(Vec<u8>);

impl io::Write for Packed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        const SPARE_BYTES: usize = 512;
        if self.0.capacity() - self.0.len() < bytes.len() {
            self.0.reserve(bytes.len() + SPARE_BYTES);
        }
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn unpack<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    unpack_at_most(bytes, usize::MAX)
}

/// Deserializes untrusted bytes. Input with more than `values` values is rejected before any of them is built.
pub fn unpack_at_most<T: DeserializeOwned>(bytes: &[u8], values: usize) -> io::Result<T> {
    let reader = || {
        let mut reader = rmp_serde::Deserializer::from_read_ref(bytes);
        reader.set_max_depth(MAX_DEPTH);
        reader
    };
    // Each value takes at least one byte, so a short input needs no counting.
    let counted = if bytes.len() > values { count::at_most(values, &mut reader()) } else { Ok(()) };
    counted.and_then(|()| T::deserialize(&mut reader())).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
}

/// Serializes `message` with its length prefix.
pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = pack_after(&[0; 4], message)?;
    let len = checked_len(frame.len() - 4, MAX_MESSAGE_BYTES)?;
    frame[..4].copy_from_slice(&len.to_le_bytes());
    Ok(frame)
}

fn checked_len(len: usize, limit: usize) -> io::Result<u32> {
    match u32::try_from(len) {
        Ok(checked) if len <= limit => Ok(checked),
        _ => Err(io::Error::new(
            ErrorKind::InvalidData,
            format!("a message of {len} bytes is over the limit of {limit}"),
        )),
    }
}

/// Parses a length prefix, and fails if the length exceeds `limit`.
pub fn body_len(header: [u8; 4], limit: usize) -> io::Result<u32> {
    checked_len(u32::from_le_bytes(header) as usize, limit)
}

/// Deserializes a message's body with at most `values` values. Fails if fewer than `len` bytes arrived.
pub fn decode<T: DeserializeOwned>(body: &[u8], len: u32, values: usize) -> io::Result<T> {
    if body.len() < len as usize {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    unpack_at_most(body, values)
}

pub fn send(socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    send_with(socket, message, &[])
}

/// Sends a message together with `fds`.
pub fn send_with(mut socket: &UnixStream, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let frame = encode(message)?;
    let fds: Vec<_> = fds.iter().map(BorrowedFd::as_raw_fd).collect();
    let rights = [ControlMessage::ScmRights(&fds)];
    let control = if fds.is_empty() { &[][..] } else { &rights };
    let sent =
        retry(|| sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(&frame)], control, MsgFlags::MSG_NOSIGNAL, None))?;
    socket.write_all(&frame[sent..])
}

/// Receives a message. Fails with [`ErrorKind::UnexpectedEof`] if the peer has closed the socket.
pub fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<T> {
    receive_within(socket, MAX_MESSAGE_BYTES, usize::MAX)
}

/// Receives a message from an untrusted peer, with at most `limit` bytes and [`MAX_VALUES`] values.
pub fn receive_at_most<T: DeserializeOwned>(socket: &UnixStream, limit: usize) -> io::Result<T> {
    receive_within(socket, limit, MAX_VALUES)
}

/// Receives with plain reads, so the kernel discards any fds that were sent with the message.
fn receive_within<T: DeserializeOwned>(mut socket: &UnixStream, limit: usize, values: usize) -> io::Result<T> {
    let mut header = [0; 4];
    socket.read_exact(&mut header)?;
    read_body(socket, body_len(header, limit)?, values)
}

/// Receives a message and its fds. Use it only with a trusted peer, which could otherwise fill this process's fd table.
pub fn receive_with<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut header = [0; 4];
    let (got, fds) = retry(|| socket::receive(socket.as_fd(), &mut header))?;
    socket.read_exact(&mut header[got..])?;
    Ok((read_body(socket, body_len(header, MAX_MESSAGE_BYTES)?, usize::MAX)?, fds))
}

/// Returns a buffer for a body of `len` bytes. At most 64 KiB are allocated in advance, so a peer cannot cause a large
/// allocation by sending only a length. Most messages still fit in one read.
pub fn buffer_for(len: u32) -> Vec<u8> {
    Vec::with_capacity(len.min(64 << 10) as usize + 1)
}

fn read_body<T: DeserializeOwned>(socket: &UnixStream, len: u32, values: usize) -> io::Result<T> {
    let mut body = buffer_for(len);
    socket.take(len.into()).read_to_end(&mut body)?;
    decode(&body, len, values)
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
    fn nesting_is_bounded() {
        let lists = |depth| [vec![0x91; depth], vec![0xc0]].concat();
        assert!(unpack::<serde_json::Value>(&lists(MAX_DEPTH - 1)).is_ok());
        for depth in [MAX_DEPTH, 1 << 20] {
            assert_eq!(unpack::<serde_json::Value>(&lists(depth)).unwrap_err().kind(), ErrorKind::InvalidData);
        }
    }

    #[test]
    fn values_are_counted_exactly_and_of_every_kind() {
        let value = serde_json::json!([null, true, -1, 1, 0.5, "text", { "key": [] }]);
        let bytes = pack(&value).unwrap();
        assert_eq!(unpack_at_most::<serde_json::Value>(&bytes, 10).unwrap(), value);
        let refused = unpack_at_most::<serde_json::Value>(&bytes, 9).unwrap_err();
        assert_eq!(refused.to_string(), "over the limit of 9 values");
    }

    #[test]
    fn an_untrusted_message_is_limited_in_values_however_short_it_is() {
        for (items, is_taken) in [(MAX_VALUES - 1, true), (MAX_VALUES, false)] {
            let (near, far) = UnixStream::pair().unwrap();
            std::thread::spawn(move || send(&near, &vec![0_u8; items]));
            assert_eq!(receive_at_most::<Vec<u8>>(&far, MAX_MESSAGE_BYTES).is_ok(), is_taken);
        }
    }

    #[test]
    fn a_cut_message_is_the_end_of_the_stream() {
        let (mut near, far) = UnixStream::pair().unwrap();
        near.write_all(&encode(&12345).unwrap()[..6]).unwrap();
        drop(near);
        assert_eq!(receive::<u32>(&far).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }
}
