//! Reads a client's newline-delimited JSON-RPC messages.
//!
//! rmcp's own reader silently drops a line that it cannot parse, and an oversized line whose id comes last, which is
//! where the TypeScript SDK puts it. The client then waits forever. This reader finds the id and replies with an error.

use std::io;

use rmcp::ErrorData;
use rmcp::model::{ClientJsonRpcMessage, RequestId};
use tokio::io::{AsyncBufRead, AsyncBufReadExt as _, AsyncReadExt as _};

use crate::envelope::Envelope;

/// The default limit in the MCP SDKs. It bounds the memory that one request uses.
pub(crate) const MAX_MESSAGE_BYTES: usize = 16 << 20;

pub(crate) enum Line {
    Message(Box<ClientJsonRpcMessage>),
    /// An invalid line, with the error to reply with and the request's id if it has one.
    Refused(ErrorData, Option<RequestId>),
    /// A blank line, or a malformed notification or response, which JSON-RPC forbids replying to.
    Ignored,
}

/// Returns the next line and the number of its bytes that stay in memory, or `None` at the end of `input`.
pub(crate) async fn read(input: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Option<(Line, usize)>> {
    let mut line = Vec::new();
    if read_more(input, &mut line).await? == 0 {
        return Ok(None);
    }
    if line.ends_with(b"\n") || line.len() <= MAX_MESSAGE_BYTES {
        return Ok(Some((parse(&line), line.len())));
    }
    let mut envelope = Envelope::default();
    while !line.ends_with(b"\n") && !line.is_empty() {
        envelope.push(&line);
        line.clear();
        read_more(input, &mut line).await?;
    }
    envelope.push(&line);
    Ok(Some((refuse(envelope, too_large()), 0)))
}

async fn read_more(input: &mut (impl AsyncBufRead + Unpin), line: &mut Vec<u8>) -> io::Result<usize> {
    input.take(MAX_MESSAGE_BYTES as u64 + 1).read_until(b'\n', line).await
}

pub(crate) fn too_large() -> ErrorData {
    let why = format!("the message is over the limit of {} MiB, and nothing was done", MAX_MESSAGE_BYTES >> 20);
    ErrorData::invalid_request(why, None)
}

pub(crate) fn parse(line: &[u8]) -> Line {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
    if line.is_empty() {
        return Line::Ignored;
    }
    let error = match serde_json::from_slice(line) {
        Ok(message) => return Line::Message(message),
        Err(cause) if cause.is_data() => {
            ErrorData::invalid_request("the message is not a JSON-RPC 2.0 request of MCP", None)
        }
        Err(cause) => ErrorData::parse_error(format!("cannot parse the JSON: {cause}"), None),
    };
    let mut envelope = Envelope::default();
    envelope.push(line);
    refuse(envelope, error)
}

fn refuse(envelope: Envelope, error: ErrorData) -> Line {
    if envelope.expects_response() { Line::Refused(error, envelope.into_id()) } else { Line::Ignored }
}
