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

/// Returns a rule's id, given its citation. The file, the line and the reason do not count, so the id is the same after
/// the file is edited, and on every host.
pub fn id(rule: &str) -> String {
    const DIGITS: usize = 12;
    let key = rule.find(" \"").and_then(|text| rule[..text].rfind(": ")).map_or(0, |at| at + ": ".len());
    let end = rule[key..].find("\" (").map_or(rule.len(), |reason| key + reason + 1);
    let mut id = agsh_base::hash::sha256_hex(&rule[key..end]);
    id.truncate(DIGITS);
    id
}
