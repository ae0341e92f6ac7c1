//! Reads a client's messages, one a line.
//!
//! rmcp's own reader drops a line that it cannot parse, and a long one whose id comes last, as the TypeScript SDK
//! sends it. The client then waits for a reply that never comes. This one finds the id and says what was wrong.

use std::io::{self, BufRead, BufReader, Read};

use rmcp::ErrorData;
use rmcp::model::{ClientJsonRpcMessage, RequestId};
use serde::Deserialize;
use serde::de::IgnoredAny;

/// The size that MCP's SDKs allow by default. It bounds the memory of one request.
pub const MAX_LINE_BYTES: u64 = 16 << 20;
/// How much more of a line that is too long is searched for its id. The search keeps only keys and nesting.
const SEARCHED_BYTES: u64 = 3 * MAX_LINE_BYTES;

pub enum Line {
    Message(Box<ClientJsonRpcMessage>),
    /// A line to answer with this error, and its id if it has one.
    Refused(ErrorData, Option<RequestId>),
    /// A blank line, or a faulty notification or response, which JSON-RPC forbids answering.
    Ignored,
}

/// The top of a message. serde skips the rest without judging its depth or its strings' escapes.
#[derive(Deserialize)]
struct Envelope {
    id: Option<RequestId>,
    method: Option<IgnoredAny>,
    result: Option<IgnoredAny>,
    error: Option<IgnoredAny>,
}

/// The next line, or `None` at the end of `input`.
pub fn read(input: &mut impl BufRead) -> io::Result<Option<Line>> {
    let mut line = Vec::new();
    let length = input.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
    if length == 0 {
        return Ok(None);
    }
    if line.ends_with(b"\n") || (length as u64) < MAX_LINE_BYTES {
        return Ok(Some(parse(&line)));
    }
    let mut rest = RestOfLine { input, ended: false };
    let envelope = Envelope::from_reader(line.as_slice().chain((&mut rest).take(SEARCHED_BYTES)));
    io::copy(&mut rest, &mut io::sink())?;
    let why = format!("the message is over the limit of {} MiB", MAX_LINE_BYTES >> 20);
    Ok(Some(refuse(envelope, ErrorData::invalid_request(why, None))))
}

fn parse(line: &[u8]) -> Line {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
    if line.is_empty() {
        return Line::Ignored;
    }
    match serde_json::from_slice(line) {
        Ok(message) => Line::Message(message),
        Err(cause) if cause.is_data() => refuse(
            Envelope::from_reader(line),
            ErrorData::invalid_request("the message is not a JSON-RPC 2.0 request of MCP", None),
        ),
        Err(cause) => {
            refuse(Envelope::from_reader(line), ErrorData::parse_error(format!("cannot parse the JSON: {cause}"), None))
        }
    }
}

fn refuse(envelope: Option<Envelope>, error: ErrorData) -> Line {
    match envelope {
        Some(
            Envelope { id: None, method: Some(_), .. }
            | Envelope { result: Some(_), .. }
            | Envelope { error: Some(_), .. },
        ) => Line::Ignored,
        envelope => Line::Refused(error, envelope.and_then(|envelope| envelope.id)),
    }
}

impl Envelope {
    fn from_reader(line: impl Read) -> Option<Self> {
        serde_json::from_reader(BufReader::new(line)).ok()
    }
}

/// Reads through the next newline and no further.
struct RestOfLine<R> {
    input: R,
    ended: bool,
}

impl<R: BufRead> Read for RestOfLine<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.ended {
            return Ok(0);
        }
        let mut piece = Vec::new();
        let length = (&mut self.input).take(buffer.len() as u64).read_until(b'\n', &mut piece)?;
        buffer[..length].copy_from_slice(&piece);
        self.ended = piece.ends_with(b"\n");
        Ok(length)
    }
}
