//! What lets the kernel, which sees only addresses, hold a run to names.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::net::{Address, NetRequest, flag};

/// Addresses that one run may have admitted at once. The one that would expire first makes room.
pub const MAX_ADMITTED: usize = 1024;
/// The same for all runs together. The map's buckets, 16 bytes each, are there even while it is empty.
pub const MAX_ADMITTED_ON_A_HOST: usize = 64 * MAX_ADMITTED;
/// Ranges of ports for which one address can be admitted.
pub const SPANS_OF_AN_ADDRESS: usize = 16;
/// The port that a run's programs believe its resolver to have.
pub const DNS_PORT: u16 = 53;

/// A gateway is a run's resolver and proxy: a TCP and a UDP socket on one port, at the address in this
/// `/16` whose low half is that port. Whatever the run sends to that address is turned to that port.
const GATEWAYS: u32 = 0x7f61_0000;

pub const fn gateway_address(port: u16) -> u32 {
    GATEWAYS | port as u32
}

/// The port of the gateway that would have this address.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the low half is wanted")]
pub fn gateway_port(address: Address) -> Option<u16> {
    (address.high == 0 && address.low >> 16 == Address::v4(GATEWAYS).low >> 16).then_some(address.low as u16)
}

/// The key of the `ADMITTED` map.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Admitted {
    /// The run's cgroup id.
    pub run: u64,
    pub address: Address,
}

/// The value of that map: what the names that led to the address were declared for.
pub type Admissions = [Admission; SPANS_OF_AN_ADDRESS];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Admission {
    /// By `CLOCK_BOOTTIME`.
    pub until_nanos: u64,
    pub first_port: u16,
    pub last_port: u16,
    /// [`flag::TCP`] or [`flag::UDP`].
    pub protocol: u16,
    /// Non-zero if it rests on a grant, and so goes when one is revoked.
    pub by_grant: u16,
}

impl Admission {
    #[inline(always)]
    pub fn allows(&self, request: &NetRequest, now_nanos: u64) -> bool {
        now_nanos < self.until_nanos
            && request.flags & (flag::TCP | flag::UDP) == u32::from(self.protocol)
            && (u32::from(self.first_port)..=u32::from(self.last_port)).contains(&request.port)
    }
}
