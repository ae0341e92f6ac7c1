//! Generates random ids and secrets.

use crate::error::ControlError;

pub fn random_hex<const BYTES: usize>() -> Result<String, ControlError> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes)
        .map_err(|error| ControlError::Unavailable(format!("cannot get random bytes: {error}")))?;
    Ok(hex::encode(bytes))
}
