//! What the kernel remembers about a run besides its table.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Live runs on one host.
pub const MAX_RUNS: usize = 1024;
/// Their tables, with the fallbacks of those that hold grants.
pub const MAX_TABLES: usize = 4 * MAX_RUNS;
/// The level of the cgroup that holds all runs, counted from the root. Each run is a child of it.
pub const PARENT_LEVEL: i32 = 1;
/// Bound sockets of its own that a run can reach without a `connect` rule.
pub const OWN_SOCKETS: usize = 128;
/// Changed files and UDP peers remembered as reported. One that is forgotten is logged again, so this only saves events.
pub const REPORTED_KEYS: usize = 256;
/// What `socket(AF_UNSPEC)` fails with inside a run and nowhere else: `ECANCELED`. A run makes that
/// call before it starts any program, to prove that the hooks are live.
pub const CANARY_ERRNO: i32 = 125;

/// The value of the `RUNS` map, whose key is the run's cgroup id. 6.1 allows it at most 4 KiB.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RunState {
    /// Non-zero while the run has no table yet and only agsh's own set-up code is in it.
    pub preparing: u32,
    /// The worker's process id on the host.
    pub worker: u32,
    /// Every denial, reported or not.
    pub denials: u64,
    pub lost_denied: u64,
    pub lost_allowed: u64,
    pub share: Share,
    pub next_socket: u64,
    /// Addresses of sockets that the run has bound. They may be stale, and are checked when used.
    pub sockets: [u64; OWN_SOCKETS],
    pub reported: [u64; REPORTED_KEYS],
}

/// A run's use of the ring buffer, which all runs share. Processors race on these fields, so they are
/// approximate; the loss counters are exact.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Share {
    /// Bytes written so far, and how many of them are known to have been consumed.
    sent: u64,
    consumed: u64,
    /// Once the consumer passes `mark_position`, `mark_sent` bytes have been consumed.
    mark_position: u64,
    mark_sent: u64,
    second: u64,
    denied_this_second: u64,
    allowed_this_second: u64,
}

/// The ring buffer's positions, which only grow.
#[derive(Clone, Copy)]
pub struct RingPositions {
    pub consumer: u64,
    pub producer: u64,
}

impl Share {
    pub const RING_BYTES: usize = 8 << 20;
    /// Unread bytes that one run may have in the ring: about 4,500 events.
    const BACKLOG: u64 = 2 << 20;
    /// The same while the ring is over half full, so that the rest is spread over many runs.
    const BACKLOG_WHEN_CROWDED: u64 = 32 << 10;
    /// Events a second, which bounds how fast one run can fill the log's disk.
    const DENIED_RATE: u64 = 2_000;
    const ALLOWED_RATE: u64 = 20_000;

    /// Whether the run may report one more event. Allowed operations get three quarters of the
    /// backlog, so that a run cannot hide its own denials behind them.
    #[inline(always)]
    pub fn admits(&mut self, denied: bool, now_nanos: u64, ring: RingPositions) -> bool {
        if ring.consumer >= self.mark_position {
            self.consumed = if ring.consumer == ring.producer { self.sent } else { self.mark_sent };
            self.mark_position = ring.producer;
            self.mark_sent = self.sent;
        }
        let second = now_nanos / 1_000_000_000;
        if second != self.second {
            self.second = second;
            self.denied_this_second = 0;
            self.allowed_this_second = 0;
        }
        let crowded = ring.producer.wrapping_sub(ring.consumer) > Self::RING_BYTES as u64 / 2;
        let room = if crowded { Self::BACKLOG_WHEN_CROWDED } else { Self::BACKLOG };
        let backlog = self.sent.saturating_sub(self.consumed);
        if denied {
            self.denied_this_second += 1;
            backlog < room && self.denied_this_second <= Self::DENIED_RATE
        } else {
            self.allowed_this_second += 1;
            backlog < room / 4 * 3 && self.allowed_this_second <= Self::ALLOWED_RATE
        }
    }

    #[inline(always)]
    pub fn record(&mut self, bytes: u64) {
        self.sent += bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EVENT: u64 = 512;

    /// Offers events at a modest rate until one is refused, and returns how many were taken.
    fn fill(share: &mut Share, denied: bool, ring: &mut RingPositions) -> u64 {
        let mut taken = 0;
        while share.admits(denied, ring.producer * 10_000, *ring) {
            share.record(EVENT);
            ring.producer += EVENT;
            taken += 1;
        }
        taken
    }

    #[test]
    fn noisy_runs_leave_room_for_others_while_nothing_is_read() {
        let mut ring = RingPositions { consumer: 0, producer: 0 };
        for _ in 0..100 {
            assert!(fill(&mut Share::default(), true, &mut ring) >= 64);
        }
        assert!(ring.producer < Share::RING_BYTES as u64);
    }

    #[test]
    fn allowed_events_leave_room_for_denials_and_reading_frees_both() {
        let (mut share, mut ring) = (Share::default(), RingPositions { consumer: 0, producer: 0 });
        assert_eq!(fill(&mut share, false, &mut ring), 3072);
        assert_eq!(fill(&mut share, true, &mut ring), 1024);
        ring.consumer = ring.producer;
        assert_eq!(fill(&mut share, true, &mut ring), 4096);
    }

    #[test]
    fn the_rate_is_limited_each_second() {
        let (mut share, ring) = (Share::default(), RingPositions { consumer: 0, producer: 0 });
        assert_eq!((0..5_000).filter(|_| share.admits(true, 1, ring)).count(), 2_000);
        assert!(share.admits(true, 1_000_000_000, ring));
    }
}
