//! Parses `/proc/PID/stat`.

use agsh_base::error::{Context as _, Error, Result};
use agsh_base::text;

/// `USER_HZ`, which is the same on every architecture that Linux still supports.
pub(crate) const TICKS_PER_SECOND: u64 = 100;

pub struct Stat {
    pub name: String,
    pub state: char,
    pub parent: i32,
    /// The device number of the controlling terminal, or zero.
    pub terminal: u64,
    /// The user and system CPU time of the process, plus that of the children that it has reaped.
    pub cpu_ticks: u64,
    pub threads: u64,
    /// The time at which the process started, in clock ticks since boot.
    pub start_ticks: u64,
}

impl Stat {
    pub fn read(pid: i32) -> Result<Self> {
        let bytes = std::fs::read(format!("/proc/{pid}/stat")).context(format_args!("cannot look at process {pid}"))?;
        Self::parse(&text::from_bytes(&bytes)).ok_or_else(|| Error::new(format!("/proc/{pid}/stat is malformed")))
    }

    /// When the process started, on `CLOCK_BOOTTIME`, rounded down to a tick.
    pub fn start_nanos(&self) -> u64 {
        self.start_ticks.saturating_mul(1_000_000_000 / TICKS_PER_SECOND)
    }

    /// A process chooses its own name, which may contain spaces and parentheses, so the name ends at the last `) `.
    fn parse(text: &str) -> Option<Self> {
        let (name, rest) = text.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<_> = rest.split(' ').collect();
        // Fields are numbered as in proc_pid_stat(5).
        let field = |place: usize| fields.get(place - 3);
        let number = |place| field(place)?.parse::<u64>().ok();
        Some(Self {
            name: name.into(),
            state: field(3)?.parse().ok()?,
            parent: field(4)?.parse().ok()?,
            terminal: number(7).unwrap_or(0),
            cpu_ticks: (14..=17).map(number).sum::<Option<u64>>()?,
            threads: number(20)?,
            start_ticks: number(22)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_the_fields_after_it() {
        let stat = Stat::parse("7 (a) S 1 (b) T 42 7 7 0 -1 0 0 0 0 0 1 2 4 8 20 0 3 0 999 0").unwrap();
        assert_eq!((stat.name.as_str(), stat.state, stat.parent), ("a) S 1 (b", 'T', 42));
        assert_eq!((stat.cpu_ticks, stat.threads, stat.start_ticks), (15, 3, 999));
    }
}
