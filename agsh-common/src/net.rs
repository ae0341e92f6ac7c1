//! IP addresses, and the rules that allow or deny using them.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most address rules for one run, counting grants, denies and those of its layers.
pub const MAX_NET_RULES: usize = 512;

/// An IPv6 address as two numbers, most significant first. IPv4 is stored as `::ffff:a.b.c.d`, so both forms of an IPv4
/// address match the same rules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Address {
    pub high: u64,
    pub low: u64,
}

impl Address {
    pub const ANY_V4: Self = Self::v4(0);
    pub const ANY_V6: Self = Self { high: 0, low: 0 };
    pub const LOOPBACK_V4: Self = Self::v4(0x7f00_0001);
    pub const LOOPBACK_V6: Self = Self { high: 0, low: 1 };

    #[inline(always)]
    pub const fn v4(address: u32) -> Self {
        Self { high: 0, low: 0xffff << 32 | address as u64 }
    }

    #[inline(always)]
    pub const fn is_v4(self) -> bool {
        self.high == 0 && self.low >> 32 == 0xffff
    }

    #[inline(always)]
    pub fn is_any(self) -> bool {
        self == Self::ANY_V4 || self == Self::ANY_V6
    }

    #[inline(always)]
    pub fn is_loopback(self) -> bool {
        self == Self::LOOPBACK_V6 || (self.high == 0 && self.low >> 24 == Self::LOOPBACK_V4.low >> 24)
    }

    /// Returns the address that a packet for this one reaches. The kernel delivers `0.0.0.0` and `::` to loopback.
    #[must_use]
    #[inline(always)]
    pub fn as_destination(self) -> Self {
        match self {
            Self::ANY_V4 => Self::LOOPBACK_V4,
            Self::ANY_V6 => Self::LOOPBACK_V6,
            _ => self,
        }
    }
}

impl From<core::net::IpAddr> for Address {
    #[expect(clippy::cast_possible_truncation, reason = "the low half is wanted")]
    fn from(address: core::net::IpAddr) -> Self {
        match address {
            core::net::IpAddr::V4(v4) => Self::v4(v4.to_bits()),
            core::net::IpAddr::V6(v6) => Self { high: (v6.to_bits() >> 64) as u64, low: v6.to_bits() as u64 },
        }
    }
}

impl From<Address> for core::net::IpAddr {
    fn from(address: Address) -> Self {
        core::net::Ipv6Addr::from_bits(u128::from(address.high) << 64 | u128::from(address.low)).to_canonical()
    }
}

/// The bits of [`NetRule::flags`] and [`NetRequest::flags`].
pub mod flag {
    pub const TCP: u32 = 1;
    pub const UDP: u32 = 1 << 1;
    pub const CONNECT: u32 = 1 << 2;
    pub const LISTEN: u32 = 1 << 3;
    /// A request has one address family. A rule lists the families that it covers, so `[::]/0` does not match IPv4.
    pub const V4: u32 = 1 << 4;
    pub const V6: u32 = 1 << 5;
    /// Set only in rules, to mark a deny.
    pub const DENY: u32 = 1 << 6;
    /// Set only in requests, so that no rule matches them. It marks UDP to `0.0.0.0` or `::`, which a control message
    /// can redirect to any address of the host.
    pub const STEERABLE: u32 = 1 << 7;
    /// Set in a layer's rule that stands for `drop = ["net"]`. A rule of a switch that has neither this nor [`DENY`]
    /// throws that switch.
    pub const WHOLE_NETWORK: u32 = 1 << 8;
    /// The bits from this one up are the layers that a rule belongs to.
    pub const LAYERS_SHIFT: u32 = 16;
}

/// One attempt to connect to, send to or listen on an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct NetRequest {
    pub address: Address,
    pub port: u32,
    /// One protocol, one action and one family.
    pub flags: u32,
}

impl NetRequest {
    /// Returns the request to connect or send. `protocol` is [`flag::TCP`] or [`flag::UDP`].
    #[inline(always)]
    pub fn connect(protocol: u32, address: Address, port: u16) -> Self {
        if protocol == flag::UDP && address.is_any() {
            return Self::new(protocol | flag::CONNECT | flag::STEERABLE, address, port);
        }
        Self::new(protocol | flag::CONNECT, address.as_destination(), port)
    }

    /// Returns the request to listen. Port 0 asks for any free port.
    #[inline(always)]
    pub fn listen(protocol: u32, address: Address, port: u16) -> Self {
        Self::new(protocol | flag::LISTEN, address, port)
    }

    #[inline(always)]
    fn new(flags: u32, address: Address, port: u16) -> Self {
        Self { address, port: port.into(), flags: flags | if address.is_v4() { flag::V4 } else { flag::V6 } }
    }
}

/// A grant or deny for a block of addresses and a range of ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct NetRule {
    /// The network address, with `mask` already applied.
    pub network: Address,
    pub mask: Address,
    pub first_port: u16,
    pub last_port: u16,
    pub flags: u32,
}

impl NetRule {
    /// Whether the rule covers `request`. The first matching rule decides, so a table lists its denies first.
    #[inline(always)]
    pub fn matches(&self, request: &NetRequest) -> bool {
        self.flags & request.flags == request.flags
            && request.address.high & self.mask.high == self.network.high
            && request.address.low & self.mask.low == self.network.low
            && (u32::from(self.first_port)..=u32::from(self.last_port)).contains(&request.port)
    }

    #[inline(always)]
    pub const fn denies(&self) -> bool {
        self.flags & flag::DENY != 0
    }
}
