//! How long a stored right lasts: a token, a login or a standing approval.
//!
//! The wall clock can be stepped, and the kernel's clock starts again at each boot. So a right ends by whichever
//! comes first, and is deleted only by the kernel's clock.

use std::time::Duration;

use agsh_sys::clock;

/// How far the wall clock may be behind the start of a right from an earlier boot.
const SLACK_NANOS: i64 = 60_000_000_000;

pub(crate) struct Validity {
    pub from_unix_nano: i64,
    pub until_unix_nano: i64,
    /// If it was given since the machine booted.
    pub until_since_boot: Option<i64>,
}

pub(crate) fn since_boot() -> i64 {
    clock::since_boot_nanos().try_into().unwrap_or(i64::MAX)
}

/// The time of the kernel's clock at which the wall clock, as it is set now, reaches `unix_nano`.
pub(crate) fn to_since_boot(unix_nano: i64) -> i64 {
    since_boot().saturating_add(unix_nano.saturating_sub(clock::now_unix_nano()))
}

impl Validity {
    /// `None` if it does not hold now.
    pub(crate) fn remaining(&self) -> Option<Duration> {
        self.remaining_at(clock::now_unix_nano(), since_boot())
    }

    fn remaining_at(&self, unix_nano: i64, since_boot: i64) -> Option<Duration> {
        let mut left = self.until_unix_nano.saturating_sub(unix_nano);
        match self.until_since_boot {
            Some(until) => left = left.min(until.saturating_sub(since_boot)),
            // It was given on a clock that was ahead, or this one is behind.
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

    /// Of a right from 1000 to 1100 on the wall clock.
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
