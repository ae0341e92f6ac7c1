//! What an event has as its rule where no line of a manifest decided.

/// For a denial that no manifest could lift.
pub const BUILT_IN: &str = "built into agsh";
/// For a decision by the table, if the path was too long to report or there was no time.
pub const NOT_LOOKED_UP: &str = "not looked up";
pub const OWN_SOCKET: &str = "the run's own socket";
pub const BY_NAME: &str = "admitted by the lookup of a declared name";
