//! Clocks. Kernel events and deadlines use `CLOCK_BOOTTIME`, which keeps counting during suspend and cannot be set.

use std::sync::LazyLock;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

pub fn since_boot() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).map(Duration::from).unwrap_or_default()
}

pub fn since_boot_nanos() -> u64 {
    since_boot().as_nanos().try_into().unwrap_or(u64::MAX)
}

/// Returns a positive number that identifies the current boot. It is always 1 if the kernel's boot id cannot be read.
pub fn boot_id() -> i64 {
    static ID: LazyLock<i64> = LazyLock::new(|| {
        let uuid = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        uuid.trim().rsplit('-').next().and_then(|end| i64::from_str_radix(end, 16).ok()).unwrap_or(0) + 1
    });
    *ID
}

/// Returns the wall-clock time in nanoseconds since the Unix epoch, as the gRPC schema represents times.
pub fn now_unix_nano() -> i64 {
    i64::try_from(jiff::Timestamp::now().as_nanosecond()).unwrap_or(i64::MAX)
}

/// Returns the clock from which the kernel takes a file's times. It lags [`now_unix_nano`] by up to a tick.
pub fn file_time_now() -> i64 {
    let now = clock_gettime(ClockId::CLOCK_REALTIME_COARSE).map(Duration::from).unwrap_or_default();
    now.as_nanos().try_into().unwrap_or(i64::MAX)
}
