//! The clock by which retention measures an event's age. Pruning cannot be undone, so this clock follows a step of the
//! wall clock only after the step has persisted, and then gradually.

use std::collections::BTreeMap;

use agsh_sys::clock;

use crate::validity;

const SECOND: i64 = 1_000_000_000;
/// How long the wall clock must run without a step before this clock follows it.
const SETTLING: i64 = 600 * SECOND;
/// The extra seconds that this clock gains or loses each second while it catches up, so that it covers a day in an
/// hour.
const CATCH_UP_RATE: i64 = 23;
/// The wall clock and the boot clock may drift apart by a second, plus the time between two readings divided by this
/// number. More counts as a step.
const DRIFT_FRACTION: i64 = 1000;

/// The host's clocks at one moment, in nanoseconds.
#[derive(Clone, Copy)]
pub struct Reading {
    boot_id: i64,
    pub since_boot: i64,
    pub wall: i64,
}

impl Reading {
    pub fn now() -> Self {
        Self { boot_id: clock::boot_id(), since_boot: validity::since_boot(), wall: clock::now_unix_nano() }
    }
}

#[derive(Clone, Copy)]
pub struct AgeClock {
    last: Reading,
    /// This clock's own time at the reading `last`.
    time: i64,
    /// When the wall clock was last stepped, on the boot clock.
    steady_since: i64,
}

impl AgeClock {
    /// Starts the clock at `time`, the latest time that is known to have passed, or at the wall clock if that is
    /// earlier.
    pub fn starting_at(time: i64, now: Reading) -> Self {
        Self { last: now, time: time.min(now.wall), steady_since: now.since_boot }
    }

    /// Restores the clock from the result of [`Self::marks`], with the names' common prefix removed.
    pub fn from_marks(marks: &BTreeMap<String, u64>) -> Option<Self> {
        let value = |name| marks.get(name).map(|value| value.cast_signed());
        let last = Reading { boot_id: value("boot_id")?, since_boot: value("since_boot")?, wall: value("wall")? };
        Some(Self { last, time: value("time")?, steady_since: value("steady_since")? })
    }

    pub fn marks(&self, prefix: &str) -> Vec<(String, Option<u64>)> {
        let Self { last: Reading { boot_id, since_boot, wall }, time, steady_since } = *self;
        let values = [
            ("boot_id", boot_id),
            ("since_boot", since_boot),
            ("wall", wall),
            ("time", time),
            ("steady_since", steady_since),
        ];
        values.map(|(name, value)| (format!("{prefix}{name}"), Some(value.cast_unsigned()))).into()
    }

    /// Advances the clock and returns its time, which is never ahead of the wall clock.
    pub fn advance(&mut self, now: Reading) -> i64 {
        let is_same_boot = now.boot_id == self.last.boot_id;
        // After a reboot only the uptime is certain. The time that the host was off is treated as a step.
        let elapsed = if is_same_boot { now.since_boot.saturating_sub(self.last.since_boot) } else { now.since_boot };
        let step = now.wall.saturating_sub(self.last.wall).saturating_sub(elapsed).saturating_abs();
        if !is_same_boot || step > SECOND + elapsed / DRIFT_FRACTION {
            self.steady_since = now.since_boot;
        }
        let settled = now.since_boot.saturating_sub(self.steady_since).saturating_sub(SETTLING).min(elapsed).max(0);
        let limit = settled.saturating_mul(CATCH_UP_RATE);
        let counted = self.time.saturating_add(elapsed);
        self.time = counted.saturating_add(now.wall.saturating_sub(counted).clamp(-limit, limit));
        self.last = now;
        self.time.min(now.wall)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: i64 = 1_800_000_000;
    const HOUR: i64 = 3600;
    const DAY: i64 = 24 * HOUR;

    /// Returns a reading `second` seconds after boot, with the wall clock `ahead` by that many seconds.
    fn reading(boot_id: i64, second: i64, ahead: i64) -> Reading {
        Reading { boot_id, since_boot: second * SECOND, wall: (START + second + ahead) * SECOND }
    }

    /// Advances the clock each minute, with a round trip through its marks. Returns how far it ends up ahead of the
    /// true time.
    fn run(clock: &mut AgeClock, boot_id: i64, seconds: std::ops::RangeInclusive<i64>, ahead: i64) -> i64 {
        let mut error = 0;
        for second in seconds.step_by(60) {
            let marks = clock.marks("").into_iter().map(|(name, value)| (name, value.unwrap()));
            *clock = AgeClock::from_marks(&marks.collect()).unwrap();
            error = clock.advance(reading(boot_id, second, ahead)) / SECOND - START - second;
        }
        error
    }

    fn fresh() -> AgeClock {
        AgeClock::starting_at(START * SECOND, reading(1, 0, 0))
    }

    #[test]
    fn a_short_step_either_way_leaves_no_trace() {
        for step in [365 * DAY, -365 * DAY] {
            let mut clock = fresh();
            assert_eq!(run(&mut clock, 1, 0..=HOUR, 0), 0);
            assert_eq!(run(&mut clock, 1, HOUR + 60..=HOUR + 600, step), step.min(0));
            assert_eq!(run(&mut clock, 1, HOUR + 660..=HOUR + 660, 0), 0);
        }
    }

    #[test]
    fn a_clock_that_is_a_year_ahead_for_an_hour_costs_under_a_day() {
        assert_eq!(run(&mut fresh(), 1, 0..=HOUR, 365 * DAY), 3000 * CATCH_UP_RATE);
    }

    #[test]
    fn the_time_that_the_host_was_off_is_made_up() {
        let mut clock = fresh();
        assert_eq!(run(&mut clock, 2, 0..=600, 7 * DAY), 0);
        assert_eq!(run(&mut clock, 2, 660..=8 * HOUR, 7 * DAY), 7 * DAY);
    }
}
