//! The validity period of a stored right: a token, a login or a standing approval.
//!
//! The wall clock can be stepped, and the boot clock restarts at each boot. So a right expires at whichever of its two
//! deadlines comes first, and is deleted only once the boot clock's has passed.

use std::time::Duration;

use agsh_sys::clock;

/// How far the wall clock may be behind the start of a right from an earlier boot before that right is ignored.
const SLACK_NANOS: i64 = 60_000_000_000;

pub struct Validity {
    pub from_unix_nano: i64,
    pub until_unix_nano: i64,
    /// The deadline on the boot clock. Set only for a right that was given during this boot.
    pub until_since_boot: Option<i64>,
}

/// Returns the boot clock's time in nanoseconds, as the signed number that the stores use.
pub fn since_boot() -> i64 {
    clock::since_boot_nanos().try_into().unwrap_or(i64::MAX)
}

/// Converts a wall-clock time to the boot clock, by the wall clock's current setting.
pub fn to_since_boot(unix_nano: i64) -> i64 {
    since_boot().saturating_add(unix_nano.saturating_sub(clock::now_unix_nano()))
}

impl Validity {
    /// Returns the time left, or `None` if the right is not valid at present.
    pub fn remaining(&self) -> Option<Duration> {
        self.remaining_at(clock::now_unix_nano(), since_boot())
    }

    fn remaining_at(&self, unix_nano: i64, since_boot: i64) -> Option<Duration> {
        let mut left = self.until_unix_nano.saturating_sub(unix_nano);
        match self.until_since_boot {
            Some(until) => left = left.min(until.saturating_sub(since_boot)),
            // Either the clock was ahead when the right was given, or it is behind at present.
            None if unix_nano.saturating_add(SLACK_NANOS) < self.from_unix_nano => return None,
            None => {}
        }
        u64::try_from(left).ok().filter(|&left| left > 0).map(Duration::from_nanos)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i64 = 1_000_000_000;

    /// Returns the seconds left of a right that lasts from 1000 to 1100 on the wall clock.
    fn remaining(until_since_boot: Option<i64>, wall: i64, since_boot: i64) -> Option<u64> {
        let until_since_boot = until_since_boot.map(|until| until * SECOND);
        let validity = Validity { from_unix_nano: 1000 * SECOND, until_unix_nano: 1100 * SECOND, until_since_boot };
        validity.remaining_at(wall * SECOND, since_boot * SECOND).map(|left| left.as_secs())
    }

    #[test]
    fn a_right_expires_at_the_earlier_of_its_two_deadlines() {
        assert_eq!(remaining(Some(100), 1030, 30), Some(70));
        assert_eq!([remaining(Some(100), 0, 99), remaining(Some(100), 0, 100)], [Some(1), None]);
        assert_eq!([remaining(Some(100), 1099, 0), remaining(Some(100), 1100, 0)], [Some(1), None]);
    }

    #[test]
    fn a_right_from_an_earlier_boot_does_not_hold_before_it_was_given() {
        assert_eq!([939, 940, 1099, 1100].map(|wall| remaining(None, wall, 0)), [None, Some(160), Some(1), None]);
    }
}
