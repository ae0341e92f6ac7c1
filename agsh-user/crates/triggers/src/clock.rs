//! Decides when a schedule is due, on a wall clock that can be stepped in either direction. The decision depends only
//! on the trigger's stored state, so it is the same whether or not a broker was running during the step.

use agsh_api::proto::Trigger;

use crate::schedule::Schedule;

const MINUTE_NANOS: i64 = 60_000_000_000;
/// After the clock is stepped back by up to this much, no scheduled time fires twice.
const SMALL_STEP_NANOS: i64 = MINUTE_NANOS;
/// The same limit for a fixed-time schedule. As in Vixie cron, a larger step is taken as a correction, and the new time
/// applies at once.
const CORRECTION_NANOS: i64 = 180 * MINUTE_NANOS;

#[derive(Debug, PartialEq, Eq)]
pub struct Decision {
    /// Whether to fire now, for the trigger's current `next_unix_nano`.
    pub fires: bool,
    /// The next scheduled time, or 0 if there is none after `now`.
    pub next: i64,
}

pub fn decide(schedule: &Schedule, trigger: &Trigger, now: i64) -> Decision {
    let due = trigger.next_unix_nano;
    let fired = trigger.last.as_ref().map(|last| last.fired_unix_nano);
    let upcoming = schedule.after(now).unwrap_or(0);
    if due == 0 {
        return Decision { fires: false, next: upcoming };
    }
    if due <= now {
        // If the clock was behind and has been corrected, the times that it jumped over were already handled.
        let settled = fired.unwrap_or(trigger.added_unix_nano);
        let has_returned = due.saturating_add(SMALL_STEP_NANOS) < settled
            && settled <= now
            && schedule.after(settled).is_some_and(|next| next > now);
        // All missed times are merged into this one firing.
        return Decision { fires: !has_returned, next: upcoming };
    }
    let tolerated = if schedule.is_fixed_time() { CORRECTION_NANOS } else { SMALL_STEP_NANOS };
    let next = match fired {
        Some(fired) if (now..=now.saturating_add(tolerated)).contains(&fired) => schedule.after(fired).unwrap_or(0),
        _ => upcoming,
    };
    Decision { fires: false, next }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use agsh_api::proto::Firing;

    const SECOND: i64 = 1_000_000_000;
    const HOUR: i64 = 3600;
    const DAY: i64 = 24 * HOUR;
    const YEAR: i64 = 365 * DAY;
    /// A midnight in UTC, in 2027. The tests count seconds from this time.
    const START: i64 = 20_900 * DAY;

    /// A trigger that was added at [`START`], on a clock that the test sets.
    struct Timer(Schedule, Trigger);

    impl Timer {
        fn new(expression: &str) -> Self {
            let schedule = Schedule::parse(expression, "UTC").unwrap();
            let next_unix_nano = schedule.after(START * SECOND).unwrap();
            Self(schedule, Trigger { next_unix_nano, added_unix_nano: START * SECOND, ..Trigger::default() })
        }

        fn fires_at(&mut self, second: i64) -> bool {
            let now = (START + second).saturating_mul(SECOND);
            let Decision { fires, next } = decide(&self.0, &self.1, now);
            self.1.next_unix_nano = next;
            if fires {
                self.1.last = Some(Firing { fired_unix_nano: now, ..Firing::default() });
            }
            fires
        }

        fn firings(mut self, readings: &[i64]) -> Vec<i64> {
            readings.iter().copied().filter(|&second| self.fires_at(second)).collect()
        }
    }

    #[test]
    fn a_clock_that_was_ahead_silences_nothing() {
        for ahead in [2 * DAY, YEAR, 400 * YEAR] {
            let readings = [0, ahead, 5, 9 * HOUR, 10 * HOUR, DAY + 9 * HOUR];
            assert_eq!(Timer::new("0 9 * * *").firings(&readings), [ahead, 9 * HOUR, DAY + 9 * HOUR]);
        }
    }

    #[test]
    fn a_clock_that_was_behind_adds_no_firing_when_it_returns_and_loses_none() {
        let readings = [9 * HOUR, -YEAR, 10 * HOUR, -YEAR, DAY + 10 * HOUR];
        assert_eq!(Timer::new("0 9 * * *").firings(&readings), [9 * HOUR, DAY + 10 * HOUR]);
        assert_eq!(Timer::new("0 9 * * *").firings(&[-YEAR, 5, 9 * HOUR]), [9 * HOUR]);
    }

    #[test]
    fn a_time_comes_again_only_after_a_step_back_that_is_over_the_limit() {
        for (expression, limit) in [("0 9 * * *", 3 * HOUR), ("0 * * * *", 60)] {
            let firings = |step| Timer::new(expression).firings(&[9 * HOUR, 9 * HOUR - step, 9 * HOUR]).len();
            assert_eq!([firings(1), firings(limit), firings(limit + 1)], [1, 1, 2], "{expression}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn after_any_steps_a_schedule_fires_once_in_each_period(
            (expression, period) in prop::sample::select(&[("0 9 * * *", DAY), ("0 * * * *", HOUR), ("* * * * *", 60)]),
            steps in prop::collection::vec(prop_oneof![-100..100_i64, -DAY..DAY, -9 * YEAR..9 * YEAR], 1..8),
        ) {
            let mut timer = Timer::new(expression);
            for &step in &steps {
                timer.fires_at(step);
                prop_assert!(!timer.fires_at(step));
            }
            // The scheduled time in the first period may have fired already.
            let readings: Vec<_> = (1..=12).map(|half| steps[steps.len() - 1] + half * period / 2).collect();
            let firings = timer.firings(&readings);
            prop_assert!(firings.len() >= 5 && firings.windows(2).all(|pair| pair[1] - pair[0] == period));
        }
    }
}
