//! Numbers the states of an automaton, and limits how many there can be.

use crate::error::Error;

pub(crate) type StateId = u32;

/// States of a stage before minimizing. It is four times what a table holds, and reached within a second.
const MAX_UNMINIMIZED_STATES: usize = 1 << 16;

/// The id of the state that comes after `count` others.
pub(crate) fn next_id(count: usize) -> Result<StateId, Error> {
    let id = StateId::try_from(count).ok().filter(|_| count < MAX_UNMINIMIZED_STATES);
    id.ok_or(Error::TooComplex { what: "states", limit: MAX_UNMINIMIZED_STATES })
}
