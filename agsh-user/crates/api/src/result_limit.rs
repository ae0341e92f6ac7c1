//! The size limit of a verb's result, which depends on the MCP client.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The default and largest limit. It is about 14,000 tokens of code, which most clients accept from one call.
const MAX_BYTES: usize = 48 << 10;
/// The smallest limit. With less, there would not be enough space for each of a result's fields.
const MIN_BYTES: usize = 8 << 10;

/// Limits for clients that truncate results below the default, by the name that they report. They remove the middle of
/// a result but keep its offsets, so the model would never see that part.
const CLIENTS: [(&str, usize); 2] = [
    // This is Codex's limit for an unknown model. For its own models, the limit is four times as high.
    ("codex-mcp-client", 10_000),
    // Gemini CLI truncates at 40,000 characters, and may wrap the text first.
    ("gemini-cli-mcp-client", 39_000),
];

/// The maximum size in bytes of a result's JSON, including everything that agsh adds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "usize")]
pub struct ResultLimit(usize);

impl ResultLimit {
    pub fn of_client(name: &str) -> Self {
        CLIENTS.iter().find(|(known, _)| *known == name).map_or_else(Self::default, |(_, bytes)| Self(*bytes))
    }

    pub fn bytes(self) -> usize {
        self.0
    }
}

impl Default for ResultLimit {
    fn default() -> Self {
        Self(MAX_BYTES)
    }
}

fn out_of_range() -> String {
    format!("give a number from {MIN_BYTES} to {MAX_BYTES}")
}

impl TryFrom<usize> for ResultLimit {
    type Error = String;

    fn try_from(bytes: usize) -> Result<Self, String> {
        if (MIN_BYTES..=MAX_BYTES).contains(&bytes) { Ok(Self(bytes)) } else { Err(out_of_range()) }
    }
}

impl FromStr for ResultLimit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<usize>().map_err(|_| out_of_range())?.try_into()
    }
}
