//! The values of an event's `rule` for decisions that no line of a manifest made.

/// The rule of a denial that no manifest can override.
pub const BUILT_IN: &str = "built into agsh";
/// The rule of a decision by the kernel's table that the broker did not explain, because the path was too long to
/// report or the time for explaining had run out.
pub const NOT_LOOKED_UP: &str = "not looked up";
/// The rule of a connection to a socket on which the run itself listens.
pub const OWN_SOCKET: &str = "the run's own socket";
/// The rule of a connection to an address that the lookup of a declared name returned.
pub const BY_NAME: &str = "admitted by the lookup of a declared name";
