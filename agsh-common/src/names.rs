//! The types that enforce host name rules in the kernel, which sees only addresses. When a run resolves a granted name,
//! the resulting addresses are added to the `ADMITTED` map for a limited time.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::net::{Address, NetRequest, flag};

/// The most entries of the `ADMITTED` map for one run. At the limit, the entry that expires first is evicted.
pub const MAX_ADMITTED: usize = 1024;
/// The most entries for all runs together. The map's buckets take 16 bytes each even while it is empty.
pub const MAX_ADMITTED_ON_A_HOST: usize = 64 * MAX_ADMITTED;
/// The most port ranges in the entry for one address.
pub const SPANS_OF_AN_ADDRESS: usize = 16;
/// The port to which a run's programs send DNS queries. The hooks redirect it to the gateway's real port.
pub const DNS_PORT: u16 = 53;

/// The network of the gateways, `127.97.0.0/16`. A gateway is a run's resolver and proxy: a TCP and a UDP socket on one
/// port. The low 16 bits of its address equal that port, and all that the run sends to the address is redirected to
/// that port.
const GATEWAYS: u32 = 0x7f61_0000;

pub const fn gateway_address(port: u16) -> u32 {
    GATEWAYS | port as u32
}

/// Returns the gateway port that `address` encodes, if it is in the gateways' network.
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

/// The value of the `ADMITTED` map: the ports that were granted for the names which resolved to the address.
pub type Admissions = [Admission; SPANS_OF_AN_ADDRESS];

/// Permission to connect to one range of ports of a resolved address, until it expires.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Admission {
    /// The expiry time, on `CLOCK_BOOTTIME`.
    pub until_nanos: u64,
    pub first_port: u16,
    pub last_port: u16,
    /// [`flag::TCP`] or [`flag::UDP`], perhaps with [`Self::NOTE`].
    pub protocol: u8,
    /// In a note, the switches that a connection throws.
    pub throws: u8,
    /// [`Self::BY_GRANT`]. In a note, the bits above it are the layers that deny a connection.
    pub flags: u16,
}

impl Admission {
    /// The permission comes from a temporary grant. Such entries are removed when a grant is revoked.
    pub const BY_GRANT: u16 = 1;
    /// The entry permits nothing, and says what the layers make of the name. Unless it comes from a grant it
    /// outlasts the run, since it also decides for connections that are open.
    pub const NOTE: u8 = 1 << 7;

    #[inline(always)]
    pub fn is_note_on(&self, request: &NetRequest, now_nanos: u64) -> bool {
        now_nanos < self.until_nanos
            && request.flags & (flag::TCP | flag::UDP) | u32::from(Self::NOTE) == u32::from(self.protocol)
            && (u32::from(self.first_port)..=u32::from(self.last_port)).contains(&request.port)
    }

    #[inline(always)]
    pub fn allows(&self, request: &NetRequest, now_nanos: u64) -> bool {
        now_nanos < self.until_nanos
            && request.flags & (flag::TCP | flag::UDP) == u32::from(self.protocol)
            && (u32::from(self.first_port)..=u32::from(self.last_port)).contains(&request.port)
    }
}
