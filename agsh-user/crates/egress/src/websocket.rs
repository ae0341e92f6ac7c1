//! The WebSocket protocol (RFC 6455): the upgrade's headers, and the scrubbing of the messages that a server sends.

use std::io;

use agsh_base::error::Context as _;
use bytes::Bytes;
use hyper::header::{CONNECTION, HeaderMap, HeaderValue, SEC_WEBSOCKET_EXTENSIONS, UPGRADE};
use tokio::io::{AsyncBufRead, AsyncBufReadExt as _, AsyncReadExt as _, AsyncWrite, AsyncWriteExt as _};

use crate::request::Fault;

/// The bit in a frame's first byte that marks the last frame of a message.
const FINAL: u8 = 0x80;
/// The bits in a frame's first byte that only an extension, such as compression, may set.
const RESERVED: u8 = 0x70;
/// The bit in the opcode of a ping, a pong and a close.
const CONTROL: u8 = 0x08;
const OPCODE: u8 = 0x0f;
const CONTINUATION: u8 = 0;
/// The longest length that fits in a frame's second byte. The next two values announce a length of 2 or of 8 bytes.
const MAX_SHORT_LENGTH: u8 = 125;
/// A message up to this size is passed on in one frame. A longer one goes in several, so that memory stays constant.
const FRAGMENT_BYTES: usize = 64 << 10;

/// Whether these headers ask for a WebSocket, or agree to one.
pub(crate) fn is_upgrade(headers: &HeaderMap) -> bool {
    headers.get(UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

/// Adds the hop-by-hop headers of the upgrade. No extension is negotiated, since compression would hide a secret.
pub(crate) fn set_upgrade_headers(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    headers.remove(SEC_WEBSOCKET_EXTENSIONS);
}

/// Which part of the server's stream some bytes are.
#[derive(Clone, Copy)]
pub(crate) enum Piece {
    /// Part of a message, with more to come.
    Part,
    /// The last part of a message.
    End,
    /// The payload of a control frame, which may come between the parts of a message.
    Control,
}

/// Copies the server's frames to the client until the server closes. All payload passes through `scrub`, which may hold
/// bytes back until a message's end, so a message can leave in other fragments than it came in.
pub(crate) async fn copy_messages(
    mut server: impl AsyncBufRead + Unpin,
    mut client: impl AsyncWrite + Unpin,
    mut scrub: impl FnMut(Bytes, Piece) -> Result<Bytes, Fault>,
) -> Result<(), Fault> {
    const READ: &str = "cannot read from the WebSocket";
    const WRITE: &str = "cannot write to the WebSocket's client";
    let mut opcode = CONTINUATION;
    let mut pending = Vec::new();
    // Between frames, an error is how many servers close: they do not end TLS.
    while server.fill_buf().await.is_ok_and(|buffered| !buffered.is_empty()) {
        let (first, mut remaining) = read_header(&mut server).await.context(READ)?;
        if first & CONTROL != 0 {
            let mut payload = vec![0; remaining];
            server.read_exact(&mut payload).await.context(READ)?;
            let payload = scrub(payload.into(), Piece::Control)?;
            write_frame(&mut client, first, &payload).await.context(WRITE)?;
            continue;
        }
        if first & OPCODE != CONTINUATION {
            opcode = first & OPCODE;
        }
        while remaining > 0 {
            let mut part = vec![0; remaining.min(FRAGMENT_BYTES)];
            remaining -= server.read_exact(&mut part).await.context(READ)?;
            if pending.len() >= FRAGMENT_BYTES {
                write_frame(&mut client, opcode, &std::mem::take(&mut pending)).await.context(WRITE)?;
                opcode = CONTINUATION;
            }
            pending.extend(scrub(part.into(), Piece::Part)?);
        }
        if first & FINAL != 0 {
            pending.extend(scrub(Bytes::new(), Piece::End)?);
            write_frame(&mut client, FINAL | opcode, &std::mem::take(&mut pending)).await.context(WRITE)?;
        }
    }
    Ok(())
}

/// Reads the header of a server's frame. Returns its first byte and the length of its payload.
async fn read_header(server: &mut (impl AsyncBufRead + Unpin)) -> io::Result<(u8, usize)> {
    let malformed = || io::Error::other("the server sent a compressed, masked or malformed frame");
    let first = server.read_u8().await?;
    let length = match server.read_u8().await? {
        _ if first & RESERVED != 0 => return Err(malformed()),
        length @ ..=MAX_SHORT_LENGTH => length.into(),
        126 if first & CONTROL == 0 => server.read_u16().await?.into(),
        127 if first & CONTROL == 0 => usize::try_from(server.read_u64().await?).map_err(|_| malformed())?,
        _ => return Err(malformed()),
    };
    Ok((first, length))
}

async fn write_frame(client: &mut (impl AsyncWrite + Unpin), first: u8, payload: &[u8]) -> io::Result<()> {
    let mut frame = vec![first];
    if let Ok(length @ ..=MAX_SHORT_LENGTH) = u8::try_from(payload.len()) {
        frame.push(length);
    } else if let Ok(length) = u16::try_from(payload.len()) {
        frame.push(126);
        frame.extend(length.to_be_bytes());
    } else {
        frame.push(127);
        frame.extend((payload.len() as u64).to_be_bytes());
    }
    frame.extend(payload);
    client.write_all(&frame).await?;
    client.flush().await
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt as _;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const BINARY: u8 = 2;
    const PING: u8 = FINAL | 9;

    fn copy(mut sent: &[u8]) -> Result<Vec<(u8, Vec<u8>)>, Fault> {
        let mut copied = Vec::new();
        copy_messages(&mut sent, &mut copied, |bytes, _| Ok(bytes)).now_or_never().unwrap()?;
        let mut copied = copied.as_slice();
        let mut frames = Vec::new();
        while !copied.is_empty() {
            let (first, length) = read_header(&mut copied).now_or_never().unwrap().unwrap();
            frames.push((first, copied.split_off(..length).unwrap().to_vec()));
        }
        Ok(frames)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 50, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_message_arrives_whole_however_it_was_fragmented(
            lengths in prop::collection::vec(prop_oneof![0..130_usize, 65_530..65_540_usize, Just(200_000)], 1..5),
        ) {
            let mut sent = Vec::new();
            let mut message = Vec::new();
            for (index, &length) in (1_u8..).zip(&lengths) {
                let opcode = if index == 1 { BINARY } else { CONTINUATION };
                let last = if usize::from(index) == lengths.len() { FINAL } else { 0 };
                write_frame(&mut sent, PING, b"ping").now_or_never().unwrap().unwrap();
                write_frame(&mut sent, last | opcode, &vec![index; length]).now_or_never().unwrap().unwrap();
                message.extend(vec![index; length]);
            }
            let (pings, parts): (Vec<_>, Vec<_>) = copy(&sent).unwrap().into_iter().partition(|(first, _)| *first == PING);
            prop_assert_eq!(pings.len(), lengths.len());
            for (index, (first, payload)) in parts.iter().enumerate() {
                prop_assert_eq!(first & OPCODE, if index == 0 { BINARY } else { CONTINUATION });
                prop_assert_eq!(first & FINAL != 0, index == parts.len() - 1);
                prop_assert!(payload.len() <= 2 * FRAGMENT_BYTES);
            }
            prop_assert!(parts.into_iter().flat_map(|(_, payload)| payload).eq(message));
        }
    }

    #[test]
    fn a_frame_whose_payload_cannot_be_searched_is_refused() {
        assert_eq!(copy(b"\x81\x01a").unwrap(), [(0x81, b"a".to_vec())]);
        for frame in [&b"\xc1\x01a"[..], b"\x81\x81maska", b"\x89\x7e\x00\x01a", b"\x81\x02a"] {
            assert!(copy(frame).is_err(), "{frame:?}");
        }
    }
}
