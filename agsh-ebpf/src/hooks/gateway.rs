//! Turns whatever a run sends to its gateway's address to the gateway's port, and keeps all else out.
//!
//! So a resolver can answer on port 53, and a proxy on 443, without taking those ports from the host's
//! own servers. These programs are on the cgroup of all runs. They decide nothing, and run after the
//! LSM hooks, which let only the gateway's own run get this far.

use core::ptr::{read_volatile, write_volatile};

use agsh_common::names::DNS_PORT;
use agsh_common::net::Address;
use aya_ebpf::macros::{cgroup_sock_addr, socket_filter};
use aya_ebpf::programs::{SkBuffContext, SockAddrContext};

use crate::names::gateway_owner;

const GO_ON: i32 = 1;
/// A packet's priority, which survives loopback. Above 6 it takes a capability to set, and unlike the
/// mark, firewalls leave it alone.
const STAMP: u32 = 0x6167_7368;

#[inline(always)]
pub fn stamp(packet: &SkBuffContext) {
    // SAFETY: a field of the program's own context.
    unsafe { write_volatile(&raw mut (*packet.skb.skb).priority, STAMP) };
}

/// On the gateway's sockets from before they are bound. A check at `connect` would miss a stranger who
/// had connected to the address ahead of time, and kept trying.
#[socket_filter]
pub fn gateway_filter(packet: SkBuffContext) -> i64 {
    // SAFETY: a field of the program's own context.
    if unsafe { read_volatile(&raw const (*packet.skb.skb).priority) } == STAMP { packet.len().into() } else { 0 }
}

/// The verifier takes only whole, single fields of the context, so each access is volatile.
#[inline(always)]
fn v4(context: &SockAddrContext) -> Address {
    // SAFETY: a field of the program's own context.
    Address::v4(u32::from_be(unsafe { read_volatile(&raw const (*context.sock_addr).user_ip4) }))
}

#[inline(always)]
fn v6(context: &SockAddrContext) -> Address {
    let word = |index: usize| {
        // SAFETY: fields of the program's own context.
        u64::from(u32::from_be(unsafe { read_volatile(&raw const (*context.sock_addr).user_ip6[index]) }))
    };
    Address { high: word(0) << 32 | word(1), low: word(2) << 32 | word(3) }
}

#[inline(always)]
fn turn(context: &SockAddrContext, address: Address, port: u16) -> i32 {
    if gateway_owner(address) != 0 {
        // SAFETY: a field of the program's own context.
        unsafe { write_volatile(&raw mut (*context.sock_addr).user_port, port.to_be().into()) };
    }
    GO_ON
}

#[cgroup_sock_addr(connect4)]
pub fn gateway_connect4(context: SockAddrContext) -> i32 {
    let address = v4(&context);
    turn(&context, address, address.low as u16)
}

/// An IPv6 socket can connect to a mapped IPv4 address. Its sends to one come to [`gateway_send`].
#[cgroup_sock_addr(connect6)]
pub fn gateway_connect6(context: SockAddrContext) -> i32 {
    let address = v6(&context);
    turn(&context, address, address.low as u16)
}

#[cgroup_sock_addr(sendmsg4)]
pub fn gateway_send(context: SockAddrContext) -> i32 {
    let address = v4(&context);
    turn(&context, address, address.low as u16)
}

/// Resolvers drop an answer that does not come from the port that they asked.
#[cgroup_sock_addr(recvmsg4)]
pub fn gateway_receive(context: SockAddrContext) -> i32 {
    turn(&context, v4(&context), DNS_PORT)
}

#[cgroup_sock_addr(recvmsg6)]
pub fn gateway_receive6(context: SockAddrContext) -> i32 {
    turn(&context, v6(&context), DNS_PORT)
}
