//! Numbers the states of an automaton, and limits how many there can be.

use crate::error::Error;

pub(crate) type StateId = u32;

/// The most states before minimizing. This is four times what a table holds, and is reached within a second.
const MAX_UNMINIMIZED_STATES: usize = 1 << 16;

/// Returns the id for a new state when `count` states exist, or an error at the limit.
pub(crate) fn next_id(count: usize) -> Result<StateId, Error> {
    match StateId::try_from(count) {
        Ok(id) if count < MAX_UNMINIMIZED_STATES => Ok(id),
        _ => Err(Error::TooComplex { what: "states", limit: MAX_UNMINIMIZED_STATES }),
    }
}
