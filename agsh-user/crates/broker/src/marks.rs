//! The names of the broker's marks: numbers that are committed with the log's events, and are outside its chain.

use std::fmt::Display;

/// Which ring buffer is being logged, and how far.
pub(crate) const RING: &str = "ring";
pub(crate) const RING_POSITION: &str = "ring.position";
/// Set while a broker runs, to the id of the boot.
pub(crate) const RUNNING: &str = "running";
/// What the marks of the clock of retention start with.
pub(crate) const CLOCK: &str = "clock.";
/// What those of every run start with.
pub(crate) const RUNS: &str = "run.";

/// A run's: set from its start to its end.
pub(crate) const OPEN: &str = "open";
/// A run's: how far its events in the ring are logged, where that is ahead of [`RING_POSITION`].
pub(crate) const AHEAD: &str = "ahead";
/// A run's: what its descendants that have ended spent.
pub(crate) const SPENT_BY_ENDED_CHILDREN: [&str; 2] = ["bygone_calls", "bygone_tokens"];
pub(crate) const LOST_DENIED: &str = "lost_denied";
pub(crate) const LOST_ALLOWED: &str = "lost_allowed";
/// What the marks of a run's checkpoint start with.
pub(crate) const CHECKPOINT: &str = "checkpoint.";

pub(crate) fn of_run(run_id: impl Display, name: &str) -> String {
    format!("{RUNS}{run_id}.{name}")
}
