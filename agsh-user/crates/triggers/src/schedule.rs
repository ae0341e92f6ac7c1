//! A cron schedule in a time zone.

use agsh_base::text;
use agsh_base::text::quoted;
use croner::parser::{CronParser, FixedTimeRule, Year};
use croner::{Cron, JobType};
use jiff::Timestamp;
use jiff::tz::TimeZone;

const MAX_BYTES: usize = 256;

pub struct Schedule {
    cron: Cron,
    zone: TimeZone,
}

impl Schedule {
    pub fn parse(expression: &str, zone: &str) -> Result<Self, String> {
        let invalid = |why: &dyn std::fmt::Display| {
            format!(
                "{} is not a schedule ({why}); write minute, hour, day, month and weekday, as in \"0 9 * * MON-FRI\"",
                quoted(expression)
            )
        };
        if expression.len() > MAX_BYTES {
            return Err(invalid(&format_args!("it is over {MAX_BYTES} bytes")));
        }
        // As in Vixie cron, a time with no wildcard occurs once a day even when daylight saving time starts or ends.
        let parser = CronParser::builder().year(Year::Disallowed).fixed_time_rule(FixedTimeRule::NoWildcard).build();
        let cron = parser.parse(expression).map_err(|error| invalid(&text::printable(&error.to_string())))?;
        let zone = TimeZone::get(zone)
            .map_err(|_| format!("this host knows no time zone {}; write one such as Europe/Berlin", quoted(zone)))?;
        Ok(Self { cron, zone })
    }

    /// Whether the schedule's seconds, minutes and hours have no wildcard.
    pub fn is_fixed_time(&self) -> bool {
        self.cron.determine_job_type() == JobType::FixedTime
    }

    /// Returns the first scheduled time after `unix_nano`.
    pub fn after(&self, unix_nano: i64) -> Option<i64> {
        let second = Timestamp::from_second(unix_nano.div_euclid(1_000_000_000)).ok()?;
        let next = self.cron.find_next_occurrence(&second.to_zoned_datetime(self.zone.clone()), false).ok()?;
        next.timestamp().as_nanosecond().try_into().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use agsh_api::proto;

    /// Returns the next three scheduled times, as day and time in UTC.
    fn times(expression: &str, zone: &str, from: &str) -> Vec<String> {
        let schedule = Schedule::parse(expression, zone).unwrap();
        let from = from.parse::<Timestamp>().unwrap().as_nanosecond().try_into().unwrap();
        let times = std::iter::successors(schedule.after(from), |&last| schedule.after(last + 1));
        times.take(3).map(|time| proto::rfc3339(time, 0)[8..16].into()).collect()
    }

    #[test]
    fn a_fixed_time_comes_once_on_the_days_when_the_clocks_change() {
        // On 28 March Berlin has no 02:30, and on 31 October it has two.
        assert_eq!(times("30 2 * * *", "Europe/Berlin", "2027-03-27T00:00Z"), ["27T01:30", "28T01:00", "29T00:30"]);
        assert_eq!(times("30 2 * * *", "Europe/Berlin", "2027-10-30T00:00Z"), ["30T00:30", "31T00:30", "01T01:30"]);
        assert_eq!(times("30 2,14 * * *", "Europe/Berlin", "2027-10-31T00:00Z"), ["31T00:30", "31T13:30", "01T01:30"]);
        assert_eq!(
            times("0 9 * * MON-FRI", "America/New_York", "2027-03-12T00:00Z"),
            ["12T14:00", "15T13:00", "16T13:00"]
        );
    }

    #[test]
    fn an_interval_is_unaffected_by_clock_changes() {
        assert_eq!(times("@hourly", "Europe/Berlin", "2027-10-30T23:30Z"), ["31T00:00", "31T01:00", "31T02:00"]);
        assert_eq!(times("0 * * * *", "Europe/Berlin", "2027-03-27T23:30Z"), ["28T00:00", "28T01:00", "28T02:00"]);
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    /// A schedule moves forward through a change of daylight saving time, and skips none of its own times.
    #[test]
    fn schedule() {
        /// Half an hour before the clocks go back in Berlin, in 2027.
        const START: i64 = 1_824_942_600_000_000_000;
        let seeds = ["30 2,14 * * MON-FRI", "*/20 * 1-3 L OCT ?", "0 0 15W * 5#2", "@daily"];
        agsh_fuzz::run(&seeds, "* / , - # ? + L W 0 7 31 60 SUN FEB é", |input| {
            let schedule = match Schedule::parse(&String::from_utf8_lossy(input), "Europe/Berlin") {
                Ok(schedule) => schedule,
                Err(why) => return agsh_fuzz::assert_printable(why),
            };
            let Some(next) = schedule.after(START) else { return };
            assert!(next > START && schedule.after(next).is_none_or(|later| later > next));
            assert_eq!(schedule.after(next - 1), Some(next));
        });
    }
}
