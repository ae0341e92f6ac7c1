//! The marks by which a process has other rights than the rest of its run.

use crate::net::Address;

/// The most approvals for one command that a run can get. It keeps [`Marks::source`] below the broadcast address.
pub const MAX_SERIAL: u32 = 16_000;
/// How many approved commands the kernel remembers, and how many of their sockets. The oldest lose their rights.
pub const MAX_COMMANDS_ON_A_HOST: usize = 1024;
/// A cgroup id has this many bits. Keys and events have marks above them.
pub const CGROUP_ID_BITS: u32 = 40;
pub const CGROUP_ID_MASK: u64 = (1 << CGROUP_ID_BITS) - 1;

/// What the worker has marked a process with: its layers of `[[programs]]`, and above them the serial number of the
/// approved command that it belongs to.
///
/// The marks are the complement of the process's hard `RLIMIT_LOCKS`, which the kernel itself no longer uses. So the
/// kernel copies them at each fork and keeps them through each exec, whatever becomes of agsh's services. A process
/// without privileges can only lower that limit, and a hook lets only the worker do so.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Marks(pub u32);

#[expect(clippy::cast_possible_truncation, reason = "the low bits are wanted")]
impl Marks {
    const ALL: u32 = (1 << 22) - 1;
    /// `127.192.0.0/10`, from which marked processes connect to their gateway.
    const SOURCES: u32 = 0x7fc0_0000;
    /// The start of the name that a thread of the worker takes while it acts for a marked process.
    pub const THREAD_PREFIX: &str = "agsh-worker";

    #[inline(always)]
    pub const fn new(programs: u8, serial: u32) -> Self {
        Self((programs as u32 | serial << 8) & Self::ALL)
    }

    #[inline(always)]
    pub const fn programs(self) -> u8 {
        self.0 as u8
    }

    #[inline(always)]
    pub const fn serial(self) -> u32 {
        self.0 >> 8
    }

    #[inline(always)]
    pub const fn of_limit(hard_limit: u64) -> Self {
        Self(!hard_limit as u32 & Self::ALL)
    }

    pub const fn limit(self) -> u64 {
        !(self.0 as u64)
    }

    /// Returns the IPv4 address by which the gateway learns these marks.
    #[inline(always)]
    pub const fn source(self) -> u32 {
        Self::SOURCES | self.0
    }

    #[inline(always)]
    pub const fn of_source(source: Address) -> Self {
        let is_marked = source.is_v4() && source.low as u32 & !Self::ALL == Self::SOURCES;
        Self(if is_marked { source.low as u32 & Self::ALL } else { 0 })
    }

    /// Returns the four characters that follow [`Self::THREAD_PREFIX`]. Each is `@` plus six bits.
    pub const fn thread_suffix(self) -> [u8; 4] {
        let bits = self.0;
        (0x4040_4040 | bits & 0x3f | (bits & 0xfc0) << 2 | (bits & 0x3_f000) << 4 | (bits & 0xfc_0000) << 6)
            .to_le_bytes()
    }

    #[inline(always)]
    pub const fn of_thread_suffix(suffix: [u8; 4]) -> Self {
        let word = u32::from_le_bytes(suffix);
        Self((word & 0x3f | word >> 2 & 0xfc0 | word >> 4 & 0x3_f000 | word >> 6 & 0xfc_0000) & Self::ALL)
    }
}

/// Returns the key of the table and of the resolved addresses that an approved command has.
#[inline(always)]
pub const fn command_key(cgroup_id: u64, serial: u32) -> u64 {
    cgroup_id | (serial as u64) << CGROUP_ID_BITS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_survive_each_of_their_encodings() {
        for marks in
            [0, 1, 0x80, 0xff].into_iter().flat_map(|bits| [0, 1, 77, MAX_SERIAL].map(|it| Marks::new(bits, it)))
        {
            assert_eq!(Marks::of_limit(marks.limit()), marks);
            assert_eq!(Marks::of_source(Address::v4(marks.source())), marks);
            assert_eq!(Marks::of_thread_suffix(marks.thread_suffix()), marks);
            assert!(marks.thread_suffix().iter().all(|byte| (0x40..0x80).contains(byte)));
        }
        assert_eq!(Marks::of_source(Address::LOOPBACK_V4), Marks(0));
        assert_eq!(Marks::of_thread_suffix([0; 4]), Marks(0));
    }
}
