//! What the proxy must know of gRPC: where a stream's messages end, and how a client expects an error.

use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::{Response, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::request::{Body, Fault};

/// The headers with which a client accepts compressed messages, in gRPC and in the Connect protocol.
pub(crate) const ACCEPT_COMPRESSION: [&str; 2] = ["grpc-accept-encoding", "connect-accept-encoding"];
/// Each message starts with a byte of flags and four bytes of length.
const PREFIX_BYTES: usize = 5;
const COMPRESSED: u8 = 1;
/// gRPC clients accept only a few kilobytes of headers.
const MAX_MESSAGE_CHARS: usize = 1024;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

fn subtype(headers: &HeaderMap) -> Option<&str> {
    headers.get(CONTENT_TYPE)?.to_str().ok()?.strip_prefix("application/")?.split(['+', ';']).next()
}

pub(crate) fn is_call(headers: &HeaderMap) -> bool {
    subtype(headers) == Some("grpc")
}

/// Builds the reply that makes a gRPC call fail with `message`. A client shows nothing of an HTTP error's body.
pub(crate) fn failure(status: StatusCode, message: &str) -> Response<Body> {
    let code: u16 = match status {
        StatusCode::BAD_REQUEST => 3,
        StatusCode::GATEWAY_TIMEOUT => 4,
        StatusCode::FORBIDDEN => 7,
        StatusCode::TOO_MANY_REQUESTS => 8,
        _ => 14,
    };
    let message: String = message.chars().take(MAX_MESSAGE_CHARS).collect();
    let mut response = Response::new(Body::default());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert("grpc-status", code.into());
    if let Ok(message) = HeaderValue::try_from(utf8_percent_encode(&message, ESCAPED).to_string()) {
        headers.insert("grpc-message", message);
    }
    response
}

/// Follows the length-prefixed messages in a reply of gRPC, gRPC-Web or Connect.
#[derive(Default)]
pub(crate) struct Messages {
    /// The part of the next message's prefix that has arrived.
    prefix: Vec<u8>,
    /// The bytes of the current message that are still to come.
    remaining: usize,
}

impl Messages {
    /// Returns a tracker if the reply with these headers consists of such messages.
    pub(crate) fn of_reply(headers: &HeaderMap) -> Option<Self> {
        matches!(subtype(headers)?, "grpc" | "grpc-web" | "connect").then(Self::default)
    }

    /// Takes the next bytes of the reply, and returns whether they end where a message ends. Fails at a compressed
    /// message, in which no secret could be found.
    pub(crate) fn advance(&mut self, mut bytes: &[u8]) -> Result<bool, Fault> {
        while let Some((&first, rest)) = bytes.split_first() {
            if self.remaining > 0 {
                let taken = self.remaining.min(bytes.len());
                self.remaining -= taken;
                bytes = &bytes[taken..];
                continue;
            }
            if self.prefix.is_empty() && first & COMPRESSED != 0 {
                return Err(Fault::Failed(
                    "the reply has a compressed message, which agsh cannot search for secrets; turn the client's \
                     compression off"
                        .into(),
                ));
            }
            self.prefix.push(first);
            bytes = rest;
            if let Ok([_, length @ ..]) = <[u8; PREFIX_BYTES]>::try_from(self.prefix.as_slice()) {
                self.remaining = u32::from_be_bytes(length) as usize;
                self.prefix.clear();
            }
        }
        Ok(self.remaining == 0 && self.prefix.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_ends_of_messages_are_found_for_any_chunk_size(lengths in prop::collection::vec(0..300_u16, 1..6), size in 1..40_usize) {
            let mut reply = Vec::new();
            let mut ends = Vec::new();
            for length in lengths {
                reply.extend([0, 0, 0].into_iter().chain(length.to_be_bytes()).chain(vec![1; length.into()]));
                ends.push(reply.len());
            }
            let mut messages = Messages::default();
            let mut offset = 0;
            for chunk in reply.chunks(size) {
                offset += chunk.len();
                prop_assert_eq!(messages.advance(chunk).unwrap(), ends.contains(&offset));
            }
            prop_assert!(messages.advance(&[COMPRESSED]).is_err());
        }
    }
}
