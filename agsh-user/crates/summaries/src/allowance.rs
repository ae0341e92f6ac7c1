//! How many of a run's uses of files get an event each.

use agsh_common::run::Share;

/// A few changes are worth their names wherever they are. In the run's own directories, this many in a row get an
/// event each, and then one in each [`INTERVAL_NANOS`].
pub(crate) const IN_A_ROW: u64 = 32;
pub(crate) const INTERVAL_NANOS: u64 = 100_000_000;
const NANOS_PER_SECOND: u64 = 1_000_000_000;

#[derive(Default)]
pub(crate) struct Allowance {
    /// When all of [`IN_A_ROW`] can be had again.
    whole_at_nanos: u64,
    second: u64,
    events_this_second: u64,
}

impl Allowance {
    /// Whether a change that could be summed up gets an event of its own.
    pub(crate) fn spares(&mut self, now_nanos: u64) -> bool {
        let whole_at_nanos = self.whole_at_nanos.max(now_nanos) + INTERVAL_NANOS;
        let is_spared = whole_at_nanos <= now_nanos + IN_A_ROW * INTERVAL_NANOS;
        if is_spared {
            self.whole_at_nanos = whole_at_nanos;
        }
        is_spared
    }

    /// Counts an event, and returns whether the run is within its limit for this second.
    pub(crate) fn admits(&mut self, now_nanos: u64) -> bool {
        if now_nanos / NANOS_PER_SECOND > self.second {
            self.second = now_nanos / NANOS_PER_SECOND;
            self.events_this_second = 0;
        }
        self.events_this_second += 1;
        self.events_this_second <= Share::ALLOWED_RATE
    }
}
