//! The kernel's clock, which its events and deadlines go by. It counts on through a suspend, and nobody can set it.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

pub fn since_boot() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).map(Duration::from).unwrap_or_default()
}

pub fn since_boot_nanos() -> u64 {
    since_boot().as_nanos().try_into().unwrap_or(u64::MAX)
}
