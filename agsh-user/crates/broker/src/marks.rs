//! The names of the broker's marks. A mark is a number that is committed together with the log's events, but is not
//! part of the hash chain.

use std::fmt::Display;

/// The id of the ring buffer that is being logged. [`RING_POSITION`] is how far it has been logged.
pub(crate) const RING: &str = "ring";
pub(crate) const RING_POSITION: &str = "ring.position";
/// Holds the boot id while a broker runs, and is deleted on a clean stop.
pub(crate) const RUNNING: &str = "running";
/// The prefix of the marks that store retention's clock.
pub(crate) const CLOCK: &str = "clock.";
/// The time of the latest signature on the log.
pub(crate) const SIGNED: &str = "signed";
/// The prefix of the marks that have, for each file of the host's policy, a hash of what was last logged of it.
pub(crate) const POLICY: &str = "policy.";
/// The prefix of all marks that belong to a run.
pub(crate) const RUNS: &str = "run.";

/// A run's mark that is set from its start to its end.
pub(crate) const OPEN: &str = "open";
/// A run's mark: the ring position up to which its events are logged, if that is past [`RING_POSITION`].
pub(crate) const AHEAD: &str = "ahead";
/// A run's marks: the calls and the tokens that its ended descendants have spent.
pub(crate) const SPENT_BY_ENDED_CHILDREN: [&str; 2] = ["bygone_calls", "bygone_tokens"];
/// A run's marks: how many lost events have been reported in the log so far.
pub(crate) const LOST_DENIED: &str = "lost_denied";
pub(crate) const LOST_ALLOWED: &str = "lost_allowed";
/// A run's mark: how many of the lists that the floor has added are in the log.
pub(crate) const ADDED_FLOOR: &str = "added_floor";
/// The prefix of the marks that make up a run's checkpoint.
pub(crate) const CHECKPOINT: &str = "checkpoint.";

pub(crate) fn of_run(run_id: impl Display, name: &str) -> String {
    format!("{RUNS}{run_id}.{name}")
}
