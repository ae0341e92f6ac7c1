//! The time by which retention judges an event's age. Dropping events cannot be undone, so it follows a step of the
//! host's clock only once that has lasted, and then gradually.

use std::collections::BTreeMap;

use agsh_audit::Mark;
use agsh_sys::clock;

use crate::marks::CLOCK;
use crate::validity;

const SECOND: i64 = 1_000_000_000;
/// How long the host's clock must run without a step before it is followed.
const SETTLING: i64 = 600 * SECOND;
/// It is then approached by this many seconds each second, so this clock covers a day in an hour.
const CATCH_UP_RATE: i64 = 23;
/// The two clocks of the host may drift apart by a second, and by this fraction of the time between two readings.
const DRIFT_FRACTION: i64 = 1000;

/// The host's clocks at one moment, in nanoseconds.
#[derive(Clone, Copy)]
pub(crate) struct Reading {
    boot_id: i64,
    pub since_boot: i64,
    pub wall: i64,
}

impl Reading {
    pub(crate) fn now() -> Self {
        Self { boot_id: clock::boot_id(), since_boot: validity::since_boot(), wall: clock::now_unix_nano() }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct AgeClock {
    last: Reading,
    /// Its own time at that reading.
    time: i64,
    /// The time since boot of the last step.
    steady_since: i64,
}

impl AgeClock {
    /// `time` is the latest that is known to have come.
    pub(crate) fn starting_at(time: i64, now: Reading) -> Self {
        Self { last: now, time: time.min(now.wall), steady_since: now.since_boot }
    }

    /// Reads what [`Self::marks`] gave, without their common prefix.
    pub(crate) fn from_marks(marks: &BTreeMap<String, u64>) -> Option<Self> {
        let value = |name| marks.get(name).map(|value| value.cast_signed());
        let last = Reading { boot_id: value("boot_id")?, since_boot: value("since_boot")?, wall: value("wall")? };
        Some(Self { last, time: value("time")?, steady_since: value("steady_since")? })
    }

    pub(crate) fn marks(&self) -> Vec<Mark> {
        let Self { last: Reading { boot_id, since_boot, wall }, time, steady_since } = *self;
        let values = [
            ("boot_id", boot_id),
            ("since_boot", since_boot),
            ("wall", wall),
            ("time", time),
            ("steady_since", steady_since),
        ];
        values.map(|(name, value)| (format!("{CLOCK}{name}"), Some(value.cast_unsigned()))).into()
    }

    /// Returns the time, which is never ahead of the host's.
    pub(crate) fn advance(&mut self, now: Reading) -> i64 {
        let is_same_boot = now.boot_id == self.last.boot_id;
        // Nothing but the host's clock says how long the host was off.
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

    /// A reading `second`s after a start, of a clock that is `ahead`.
    fn reading(boot_id: i64, second: i64, ahead: i64) -> Reading {
        Reading { boot_id, since_boot: second * SECOND, wall: (START + second + ahead) * SECOND }
    }

    /// Reads the clock each minute, through its marks, and returns how far it ends ahead of the true time.
    fn run(clock: &mut AgeClock, boot_id: i64, seconds: std::ops::RangeInclusive<i64>, ahead: i64) -> i64 {
        let mut error = 0;
        for second in seconds.step_by(60) {
            let marks = clock.marks().into_iter().map(|(name, value)| (name[CLOCK.len()..].into(), value.unwrap()));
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
