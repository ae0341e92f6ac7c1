//! Resource limits, and the units that they are written in.

use serde::{Deserialize, Serialize};

/// The kernel's `PID_MAX_LIMIT`, above which it refuses a value for `pids.max`.
const MAX_PROCESSES: u64 = 1 << 22;
/// The kernel's shortest CPU quota is 1 ms, in a period of 100 ms.
const MIN_MILLICPUS: u64 = 10;
/// An upper limit that is far more processors than Linux supports.
const MAX_MILLICPUS: u64 = 100_000_000;
/// No program can start in less memory, so a smaller value means that the unit was left out.
const MIN_MEMORY: u64 = 1 << 20;
const MAX_MEMORY: u64 = 1 << 60;
/// Ten years, which keeps every deadline within the range of a clock.
const MAX_WALL_TIME_SECS: u64 = 10 * 365 * 86_400;
/// The highest level of autonomy. It is the default, and removes no verb.
pub(crate) const FULL_AUTONOMY: u64 = 2;

/// The resource limits of a run. `None` means unlimited.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    #[serde(rename = "memory_bytes")]
    pub memory: Option<u64>,
    pub processes: Option<u64>,
    pub millicpus: Option<u64>,
    #[serde(rename = "wall_time_seconds")]
    pub wall_time_secs: Option<u64>,
    /// This and the next two fields limit a single verb call.
    #[serde(rename = "call_timeout_seconds")]
    pub call_timeout_secs: Option<u64>,
    #[serde(rename = "call_memory_bytes")]
    pub call_memory: Option<u64>,
    #[serde(rename = "call_cpu_time_seconds")]
    pub call_cpu_time_secs: Option<u64>,
    /// This and the next two fields are budgets for the run and its children together.
    pub calls: Option<u64>,
    pub tokens: Option<u64>,
    pub children: Option<u64>,
    pub autonomy: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub enum Limit {
    Memory,
    Processes,
    Cpus,
    WallTime,
    CallTimeout,
    CallMemory,
    CallCpuTime,
    Calls,
    Tokens,
    Children,
    Autonomy,
}

impl Limit {
    pub const ALL: [Self; 11] = [
        Self::Memory,
        Self::Processes,
        Self::Cpus,
        Self::WallTime,
        Self::CallTimeout,
        Self::CallMemory,
        Self::CallCpuTime,
        Self::Calls,
        Self::Tokens,
        Self::Children,
        Self::Autonomy,
    ];

    pub fn key(self) -> &'static str {
        match self {
            Self::Memory => "limits.memory",
            Self::Processes => "limits.processes",
            Self::Cpus => "limits.cpus",
            Self::WallTime => "limits.wall_time",
            Self::CallTimeout => "limits.call_timeout",
            Self::CallMemory => "limits.call_memory",
            Self::CallCpuTime => "limits.call_cpu_time",
            Self::Calls => "budget.calls",
            Self::Tokens => "budget.tokens",
            Self::Children => "budget.children",
            Self::Autonomy => "autonomy",
        }
    }

    pub fn advice(self) -> &'static str {
        match self {
            Self::Memory | Self::CallMemory => {
                "write a size of at least 1 MiB with its unit, such as \"512MiB\" or \"2GB\""
            }
            Self::Processes => "write a whole number from 1 to 4194304",
            Self::Cpus => "write a number of at least 0.01, such as 2 or 0.5",
            Self::Calls | Self::Tokens | Self::Children => "write a whole number",
            Self::Autonomy => "write 0 to read, 1 to write and run too, or 2 to use secrets, spawn and ask too",
            Self::WallTime | Self::CallTimeout | Self::CallCpuTime => {
                "write whole seconds with a unit, such as \"90s\", \"10m\" or \"1h30m\", up to ten years"
            }
        }
    }

    pub fn allows(self, value: u64) -> bool {
        match self {
            Self::Memory | Self::CallMemory => (MIN_MEMORY..=MAX_MEMORY).contains(&value),
            Self::Processes => (1..=MAX_PROCESSES).contains(&value),
            Self::Cpus => (MIN_MILLICPUS..=MAX_MILLICPUS).contains(&value),
            Self::Calls | Self::Tokens | Self::Children => true,
            Self::Autonomy => value <= FULL_AUTONOMY,
            Self::WallTime | Self::CallTimeout | Self::CallCpuTime => (1..=MAX_WALL_TIME_SECS).contains(&value),
        }
    }

    pub fn parse(self, text: &str) -> Option<u64> {
        let text = text.trim().to_ascii_lowercase();
        let value = match self {
            Self::Memory | Self::CallMemory => parse_size(&text),
            Self::Processes | Self::Calls | Self::Tokens | Self::Children | Self::Autonomy => text.parse().ok(),
            Self::Cpus => scale(&text, 1000),
            Self::WallTime | Self::CallTimeout | Self::CallCpuTime => parse_duration(&text),
        };
        value.filter(|&value| self.allows(value))
    }

    /// Prints `value` in the syntax of a manifest.
    pub fn show(self, value: u64) -> String {
        match self {
            Self::Memory | Self::CallMemory if value.is_multiple_of(1 << 20) => format!("{}MiB", value >> 20),
            Self::Memory | Self::CallMemory => format!("{value}B"),
            Self::Cpus if value.is_multiple_of(1000) => (value / 1000).to_string(),
            Self::Cpus => format!("{}.{:03}", value / 1000, value % 1000).trim_end_matches('0').into(),
            Self::Processes | Self::Calls | Self::Tokens | Self::Children | Self::Autonomy => value.to_string(),
            Self::WallTime | Self::CallTimeout | Self::CallCpuTime => format!("{value}s"),
        }
    }
}

impl Limits {
    pub fn autonomy(&self) -> u64 {
        self.autonomy.unwrap_or(FULL_AUTONOMY)
    }

    pub fn get(&self, limit: Limit) -> Option<u64> {
        *self.clone().slot(limit)
    }

    pub(crate) fn slot(&mut self, limit: Limit) -> &mut Option<u64> {
        match limit {
            Limit::Memory => &mut self.memory,
            Limit::Processes => &mut self.processes,
            Limit::Cpus => &mut self.millicpus,
            Limit::WallTime => &mut self.wall_time_secs,
            Limit::CallTimeout => &mut self.call_timeout_secs,
            Limit::CallMemory => &mut self.call_memory,
            Limit::CallCpuTime => &mut self.call_cpu_time_secs,
            Limit::Calls => &mut self.calls,
            Limit::Tokens => &mut self.tokens,
            Limit::Children => &mut self.children,
            Limit::Autonomy => &mut self.autonomy,
        }
    }

    /// Lowers each limit to that of `other`, where `other` is stricter.
    pub fn cap(&mut self, other: &Self) {
        for limit in Limit::ALL {
            if let Some(cap) = other.get(limit) {
                let slot = self.slot(limit);
                *slot = Some(slot.map_or(cap, |own| own.min(cap)));
            }
        }
    }

    /// Replaces each limit that `other` sets.
    pub fn overlay(&mut self, other: &Self) {
        for limit in Limit::ALL {
            *self.slot(limit) = other.get(limit).or(self.get(limit));
        }
    }
}

/// Parses a decimal number and multiplies it by `unit`, rounding down.
fn scale(number: &str, unit: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = [whole, fraction].concat().parse().ok()?;
    let divisor = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    (digits.checked_mul(unit.into())? / divisor).try_into().ok()
}

/// Removes a number and its unit from the front of `text`, and returns both.
fn take_quantity<'a>(text: &mut &'a str) -> (&'a str, &'a str) {
    let (number, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let rest = rest.trim_start();
    let (unit, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(rest.len()));
    *text = rest.trim_start();
    (number, unit)
}

/// Parses lower-case text such as `2gib` into bytes.
pub fn parse_size(mut text: &str) -> Option<u64> {
    let (number, unit) = take_quantity(&mut text);
    let unit = match unit.as_bytes() {
        [] | [b'b'] => 1,
        [letter, suffix @ ..] => {
            let power = (1..).zip(b"kmgt").find(|(_, known)| *known == letter)?.0;
            // A unit of one letter is a power of 1024, as it is for cgroups, systemd and Docker.
            match suffix {
                b"" | b"i" | b"ib" => 1024_u64.pow(power),
                b"b" => 1000_u64.pow(power),
                _ => return None,
            }
        }
    };
    if text.is_empty() { scale(number, unit) } else { None }
}

/// Parses lower-case text such as `1h30m` into whole seconds.
pub(crate) fn parse_duration(mut text: &str) -> Option<u64> {
    let mut millis = 0_u64;
    while !text.is_empty() {
        let (number, unit) = take_quantity(&mut text);
        let seconds = match unit {
            "s" | "sec" | "secs" | "second" | "seconds" => 1,
            "m" | "min" | "mins" | "minute" | "minutes" => 60,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3600,
            "d" | "day" | "days" => 86_400,
            _ => return None,
        };
        millis = millis.checked_add(scale(number, seconds * 1000)?)?;
    }
    millis.is_multiple_of(1000).then_some(millis / 1000)
}

/// Parses a positive duration from a flag or a setting into seconds.
pub fn parse_seconds(text: &str) -> Result<u64, &'static str> {
    let seconds = parse_duration(&text.trim().to_ascii_lowercase()).filter(|&seconds| seconds > 0);
    seconds.ok_or("write whole seconds with a unit, such as 90s, 10m, 1h30m or 7d")
}
