//! Parses a server's JSON-RPC messages, and limits how much of them one request may bring.

use agsh_sys::wire::count;
use serde_json::Value;

use crate::error::ToolError;

/// The limit on all that a server sends until it has answered one request. The broker holds the answer in memory.
const MAX_BYTES: usize = 8 << 20;
const MAX_MESSAGES: usize = 10_000;
/// A small value takes far more memory than its JSON suggests.
const MAX_VALUES: usize = 250_000;

/// What a server has sent during one request.
#[derive(Default)]
pub(crate) struct Allowance {
    bytes: usize,
    messages: usize,
}

impl Allowance {
    pub(crate) fn take_bytes(&mut self, bytes: usize) -> Result<(), ToolError> {
        self.bytes += bytes;
        if self.bytes > MAX_BYTES {
            return Err(ToolError::broken(format_args!("it sent over {} MiB for one request", MAX_BYTES >> 20)));
        }
        Ok(())
    }

    /// Returns null for what is not JSON. Many servers print a banner or their log on standard output.
    pub(crate) fn take_message(&mut self, bytes: &[u8]) -> Result<Value, ToolError> {
        self.messages += 1;
        if self.messages > MAX_MESSAGES {
            return Err(ToolError::broken(format_args!("it sent over {MAX_MESSAGES} messages for one request")));
        }
        match parse(bytes) {
            Err(error) if error.is_data() => {
                Err(ToolError::broken(format_args!("it sent a message of over {MAX_VALUES} values")))
            }
            parsed => Ok(parsed.unwrap_or_default()),
        }
    }
}

pub(crate) fn parse(bytes: &[u8]) -> serde_json::Result<Value> {
    count::at_most(MAX_VALUES, &mut serde_json::Deserializer::from_slice(bytes))?;
    serde_json::from_slice(bytes)
}
