//! Reads a prompt or a plan's input from standard input.

use std::io::{Read as _, stdin};

use agsh_base::text;
use anyhow::{Context as _, ensure};

/// A prompt is passed as one command-line argument, which the kernel limits to 128 KiB.
pub const MAX_PROMPT_BYTES: usize = 100 << 10;

/// The limit on standard input, which is about a million tokens.
pub(crate) const MAX_INPUT_BYTES: u64 = 4 << 20;

pub fn read_input() -> anyhow::Result<String> {
    let mut input = Vec::new();
    stdin().take(MAX_INPUT_BYTES + 1).read_to_end(&mut input).context("cannot read standard input")?;
    ensure!(input.len() as u64 <= MAX_INPUT_BYTES, "standard input is over {} MiB", MAX_INPUT_BYTES >> 20);
    Ok(text::from_bytes(&input))
}
