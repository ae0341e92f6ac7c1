//! Reads the record of a run's changes, for `agsh changes`, `agsh undo` and the board.

pub(crate) mod for_board;
pub(crate) mod listing;
pub(crate) mod log;
pub(crate) mod record;
