//! The state that the BPF programs keep for a run in addition to its table, and the rate limits on its events.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::event::Action;

/// The most live runs on one host.
pub const MAX_RUNS: usize = 1024;
/// The most tables on one host, including the fallback tables of runs that hold grants.
pub const MAX_TABLES: usize = 4 * MAX_RUNS;
/// How many of its own bound sockets a run can reach without a `connect` rule.
pub const OWN_SOCKETS: usize = 128;
/// The size of the cache of changed files and UDP peers that were already reported. An evicted key is simply reported
/// again.
pub const REPORTED_KEYS: usize = 256;
/// `ECANCELED`, with which `socket(AF_UNSPEC)` fails inside a run and nowhere else. A run makes that call before it
/// starts any program, to prove that the hooks are active.
pub const CANARY_ERRNO: i32 = 125;

/// The value of the `RUNS` map, whose key is the run's cgroup id. Linux 6.1 limits it to 4 KiB.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RunState {
    /// Non-zero while the run has no table yet and only agsh's own set-up code is in it.
    pub preparing: u32,
    /// The worker's process id on the host. Services in a container cannot know it, so the first hook that the worker
    /// passes notes it.
    pub worker: u32,
    /// The number of denials, whether or not they were reported.
    pub denials: u64,
    pub lost_denied: u64,
    pub lost_allowed: u64,
    pub share: Share,
    pub next_socket: u64,
    /// Kernel addresses of the sockets that the run has bound. They may be stale, so each is checked when it is used.
    pub sockets: [u64; OWN_SOCKETS],
    pub reported: [u64; REPORTED_KEYS],
}

/// The class of an event, which determines its quota in the ring buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// An allowed use of a file. A build makes thousands, so they have a separate quota and cannot crowd out other
    /// events.
    Bulk,
    /// Anything else that was allowed, such as an exec or a connection.
    Notable,
    Denied,
}

impl Class {
    #[inline(always)]
    pub fn of(action: u8, denied: bool) -> Self {
        if denied {
            Self::Denied
        } else if action <= Action::Ioctl as u8
            || action == Action::MapExecutable as u8
            || action == Action::LinkFrom as u8
        {
            Self::Bulk
        } else {
            Self::Notable
        }
    }

    /// Returns the bit offset of this class's counter in a word that packs two counters.
    #[inline(always)]
    fn shift(self) -> u32 {
        if self == Self::Bulk { 0 } else { 32 }
    }

    #[inline(always)]
    fn count_in(self, word: u64) -> u64 {
        word >> self.shift() & 0xffff_ffff
    }
}

/// A run's use of the ring buffer, which all runs share. CPUs update these fields without locking, so they are
/// approximate, unlike the counters of lost events.
///
/// `sent`, `consumed`, `mark_sent` and `allowed_this_second` each pack two wrapping 32-bit counters: for bulk events in
/// the low half, and for the others in the high half.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Share {
    /// The bytes that the run has written so far.
    sent: u64,
    /// How many of those bytes are known to have been consumed.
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
    pub const WAKE_BYTES: u64 = 256 << 10;
    /// The most unread bytes that one run may have in the ring, not counting its bulk events. This is about 4,500
    /// events.
    const BACKLOG: u64 = 2 << 20;
    /// Once the ring holds more than `BACKLOG` bytes, each run's limit halves with every further `1 << HALVING_SHIFT`
    /// bytes. Runs that flood the ring thus converge on equal shares, and a later run still gets at least half of such
    /// a share.
    const HALVING_SHIFT: u32 = 19;
    /// Bulk events are dropped while the ring holds at least this many bytes.
    const BULK_LIMIT: u64 = 4 << 20;
    /// The most events per second, which limits how fast one run can fill the log's disk.
    const DENIED_RATE: u64 = 2_000;
    pub const ALLOWED_RATE: u64 = 20_000;
    /// The broker sums most of a flood of bulk events up, and holds the rest to a further [`Self::ALLOWED_RATE`].
    const BULK_RATE: u64 = 500_000;

    /// Whether the run may report one more event. Allowed operations get three quarters of the
    /// backlog, so that a run cannot hide its own denials behind them.
    #[inline(always)]
    pub fn admits(&mut self, class: Class, now_nanos: u64, ring: RingPositions) -> bool {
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
        let used = ring.producer.wrapping_sub(ring.consumer);
        let room = Self::BACKLOG >> (used.saturating_sub(Self::BACKLOG) >> Self::HALVING_SHIFT & 15);
        let backlog = class.count_in(self.sent).wrapping_sub(class.count_in(self.consumed)) & 0xffff_ffff;
        // A race can leave more consumed than sent.
        let backlog = if backlog >= 1 << 31 { 0 } else { backlog };
        if class == Class::Denied {
            self.denied_this_second += 1;
            return backlog < room && self.denied_this_second <= Self::DENIED_RATE;
        }
        self.allowed_this_second += 1 << class.shift();
        backlog < room / 4 * 3
            && class.count_in(self.allowed_this_second)
                <= if class == Class::Bulk { Self::BULK_RATE } else { Self::ALLOWED_RATE }
            && (class != Class::Bulk || used < Self::BULK_LIMIT)
    }

    /// Counts an entry, and returns the flags to submit it with. The enforcer lets events gather for a moment, so it is
    /// woken each time that the run has written [`Self::WAKE_BYTES`].
    #[inline(always)]
    pub fn record(&mut self, class: Class, bytes: u64) -> u64 {
        const BPF_RB_FORCE_WAKEUP: u64 = 2;
        let before = self.sent;
        self.sent = before.wrapping_add(bytes << class.shift());
        ((class.count_in(before ^ self.sent) / Self::WAKE_BYTES) & 1) * BPF_RB_FORCE_WAKEUP
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EVENT: u64 = 512;
    const EMPTY: RingPositions = RingPositions { consumer: 0, producer: 0 };

    /// Offers events below the rate limit until one is refused, and returns how many were accepted.
    fn fill(share: &mut Share, class: Class, ring: &mut RingPositions) -> u64 {
        let mut taken = 0;
        while share.admits(class, ring.producer * 10_000, *ring) {
            share.record(class, EVENT);
            ring.producer += EVENT;
            taken += 1;
        }
        taken
    }

    #[test]
    fn noisy_runs_leave_room_for_every_other_while_nothing_is_read() {
        let mut ring = EMPTY;
        for run in 0..MAX_RUNS {
            let least = match run {
                0..32 => 64,
                32..512 => 4,
                _ => 2,
            };
            assert!(fill(&mut Share::default(), Class::Denied, &mut ring) >= least, "{run}");
        }
        assert!(ring.producer < Share::RING_BYTES as u64);
    }

    #[test]
    fn allowed_events_leave_room_for_denials_and_reading_frees_both() {
        let (mut share, mut ring) = (Share::default(), EMPTY);
        assert_eq!(fill(&mut share, Class::Notable, &mut ring), 3072);
        assert_eq!(fill(&mut share, Class::Denied, &mut ring), 1024);
        ring.consumer = ring.producer;
        assert_eq!(fill(&mut share, Class::Denied, &mut ring), 4096);
    }

    #[test]
    fn the_bulk_events_of_any_number_of_runs_leave_each_room_for_the_others() {
        let (mut shares, mut ring) = ([Share::default(); 200], EMPTY);
        assert_eq!(fill(&mut shares[0], Class::Bulk, &mut ring), 3072);
        for share in &mut shares {
            fill(share, Class::Bulk, &mut ring);
        }
        assert_eq!(fill(&mut shares[0], Class::Notable, &mut ring), 192);
        assert_eq!(fill(&mut shares[0], Class::Denied, &mut ring), 64);
    }

    #[test]
    fn a_backlog_is_counted_across_a_wrap() {
        for class in [Class::Bulk, Class::Notable] {
            let (mut share, mut ring) = (Share { sent: 0xffff_f000_ffff_f000, ..Share::default() }, EMPTY);
            assert_eq!(fill(&mut share, class, &mut ring), 3072);
        }
    }

    #[test]
    fn a_run_wakes_the_enforcer_at_regular_amounts() {
        for class in [Class::Bulk, Class::Notable] {
            let mut share = Share::default();
            let wake_ups = (0..4 * Share::WAKE_BYTES / EVENT).filter(|_| share.record(class, EVENT) != 0);
            assert_eq!(wake_ups.count(), 4);
        }
    }

    #[test]
    fn each_class_has_its_own_rate_each_second() {
        let mut share = Share::default();
        let classes = [Class::Bulk, Class::Notable, Class::Denied];
        let taken = classes.map(|class| (0..600_000).filter(|_| share.admits(class, 1, EMPTY)).count());
        assert_eq!(taken, [500_000, 20_000, 2_000]);
        assert!(classes.into_iter().all(|class| share.admits(class, 1_000_000_000, EMPTY)));
    }
}
