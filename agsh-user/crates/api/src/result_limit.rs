//! How large a result may be for the client that gets it.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// About 14,000 tokens of code, which is under what most clients take from one call.
const MAX_BYTES: usize = 48 << 10;
/// In less, a result's fields could not each have a share.
const MIN_BYTES: usize = 8 << 10;

/// Clients that cut a smaller result themselves, by the name that they give. They drop its middle and keep its
/// offsets, so the model would never see that part.
const CLIENTS: [(&str, usize); 2] = [
    // Its limit for a model that it does not know. For its own models it is four times that.
    ("codex-mcp-client", 10_000),
    // It cuts at 40,000 characters, and may wrap the text first.
    ("gemini-cli-mcp-client", 39_000),
];

/// The most bytes of a result's JSON, with all that agsh adds to it.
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
