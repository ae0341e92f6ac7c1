//! Generates random ids and secrets.

use agsh_base::error::Context as _;

use crate::error::ControlError;

pub fn random_hex<const BYTES: usize>() -> Result<String, ControlError> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).context("cannot get random bytes")?;
    Ok(hex::encode(bytes))
}
