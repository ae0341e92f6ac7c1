//! Accessors for sockets.

use agsh_common::net::Address;

use super::primitives::{layout, peek};
use super::tasks::{Task, run_of_cgroup};

/// A `struct sock`. It is read only with [`peek`], so using the address of a freed socket is safe.
#[derive(Clone, Copy)]
pub struct Sock(pub u64);

impl Sock {
    pub const AF_UNIX: u16 = 1;
    pub const AF_INET: u16 = 2;
    pub const AF_INET6: u16 = 10;
    pub const IPPROTO_TCP: u16 = 6;
    pub const IPPROTO_UDP: u16 = 17;

    #[inline(always)]
    pub fn of_socket(socket: u64) -> Self {
        Self(peek(socket + layout!(socket_sock)))
    }

    #[inline(always)]
    pub fn family(self) -> u16 {
        peek(self.0 + layout!(sock_family))
    }

    #[inline(always)]
    pub fn is_ip(self) -> bool {
        matches!(self.family(), Self::AF_INET | Self::AF_INET6)
    }

    #[inline(always)]
    pub fn protocol(self) -> u16 {
        peek(self.0 + layout!(sock_protocol))
    }

    #[inline(always)]
    pub fn is_listening(self) -> bool {
        const TCP_LISTEN: u8 = 10;
        peek::<u8>(self.0 + layout!(sock_state)) == TCP_LISTEN
    }

    #[inline(always)]
    pub fn is_connected(self) -> bool {
        const TCP_ESTABLISHED: u8 = 1;
        peek::<u8>(self.0 + layout!(sock_state)) == TCP_ESTABLISHED
    }

    /// Returns the local port, which is zero before the socket is bound and after it is closed.
    #[inline(always)]
    pub fn port(self) -> u16 {
        peek(self.0 + layout!(sock_port))
    }

    /// Returns the local address that the socket is bound to.
    #[inline(always)]
    pub fn address(self) -> Address {
        if self.family() == Self::AF_INET6 {
            peek_v6(self.0.wrapping_add(layout!(sock_address_v6)))
        } else {
            peek_v4(self.0 + layout!(sock_address_v4))
        }
    }

    #[inline(always)]
    fn bits(self, bit_offset: u64) -> u8 {
        peek::<u8>(self.0 + bit_offset / 8) >> (bit_offset % 8)
    }

    #[inline(always)]
    pub fn is_v6_only(self) -> bool {
        self.bits(layout!(sock_v6_only)) & 1 != 0
    }

    /// Returns whether the local address was given to `bind` and not chosen by the kernel.
    #[inline(always)]
    pub fn chose_address(self) -> bool {
        self.bits(layout!(sock_locks)) & 4 != 0
    }

    #[inline(always)]
    pub fn chose_port(self) -> bool {
        self.bits(layout!(sock_locks)) & 8 != 0
    }

    /// Returns whether this is a kernel socket, such as one that a network file system uses.
    #[inline(always)]
    pub fn belongs_to_the_kernel(self) -> bool {
        self.bits(layout!(sock_of_kernel)) & 1 != 0
    }

    /// Returns the address and the port that the socket is connected to.
    #[inline(always)]
    pub fn peer(self) -> (Address, u16) {
        let address = if self.family() == Self::AF_INET6 {
            peek_v6(self.0.wrapping_add(layout!(sock_peer_v6)))
        } else {
            peek_v4(self.0 + layout!(sock_peer_v4))
        };
        (address, u16::from_be(peek(self.0 + layout!(sock_peer_port))))
    }

    /// Returns the process that listens on a Unix socket, or that is at its other end. If that process has exited, the
    /// result belongs to no run.
    #[inline(always)]
    pub fn peer_process(self) -> Task {
        let link: u64 = peek(peek::<u64>(self.0 + layout!(sock_peer_process)) + layout!(pid_tasks));
        Task(link.wrapping_sub(layout!(task_pid_links)))
    }

    /// Returns the cgroup id of the run that created the socket.
    #[inline(always)]
    pub fn run(self) -> u64 {
        run_of_cgroup(peek(self.0 + layout!(sock_cgroup)))
    }
}

#[inline(always)]
pub fn peek_v4(address: u64) -> Address {
    Address::v4(u32::from_be(peek(address)))
}

#[inline(always)]
pub fn peek_v6(address: u64) -> Address {
    let [high, low] = peek::<[u64; 2]>(address);
    Address { high: u64::from_be(high), low: u64::from_be(low) }
}
