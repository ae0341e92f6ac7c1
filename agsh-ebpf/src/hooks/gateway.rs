//! Redirects all that a run sends to its gateway's address to the gateway's port, and blocks all other senders.
//!
//! This lets the resolver answer on port 53 and the proxy on port 443, without taking those ports from the host's own
//! servers. These programs are attached to the parent cgroup of all runs. They make no policy decision: they run after
//! the LSM hooks, which allow a gateway's address only to the gateway's own run.
//!
//! They also give a marked process the source address that tells the gateway its marks.

use core::ptr::{read_volatile, write_volatile};

use agsh_common::marks::Marks;
use agsh_common::names::DNS_PORT;
use agsh_common::net::Address;
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::{cgroup_sock_addr, socket_filter};
use aya_ebpf::programs::{SkBuffContext, SockAddrContext};

use crate::kernel::{Sock, layout};
use crate::marks;
use crate::names::gateway_owner;

const REFUSE: i32 = 0;
const GO_ON: i32 = 1;
/// The packet priority that marks a packet as coming from the gateway's own run. The priority survives loopback,
/// setting it above 6 needs a capability, and unlike the packet mark it is not changed by firewalls.
const STAMP: u32 = 0x6167_7368;

#[inline(always)]
pub fn stamp(packet: &SkBuffContext) {
    // SAFETY: the pointer is to a field of the context that the kernel passed to this program.
    unsafe { write_volatile(&raw mut (*packet.skb.skb).priority, STAMP) };
}

/// Drops every packet that lacks [`STAMP`]. The filter is attached to the gateway's sockets before they are bound. A
/// check at `connect` would miss an outside process that had connected to the address in advance and kept retrying.
#[socket_filter]
pub fn gateway_filter(packet: SkBuffContext) -> i64 {
    // SAFETY: the pointer is to a field of the context that the kernel passed to this program.
    if unsafe { read_volatile(&raw const (*packet.skb.skb).priority) } == STAMP { packet.len().into() } else { 0 }
}

/// Reads the IPv4 address. The verifier accepts only accesses to single, whole fields of the context, so each access is
/// volatile to keep the compiler from merging or splitting them.
#[inline(always)]
fn v4(context: &SockAddrContext) -> Address {
    // SAFETY: the pointer is to a field of the context that the kernel passed to this program.
    Address::v4(u32::from_be(unsafe { read_volatile(&raw const (*context.sock_addr).user_ip4) }))
}

#[inline(always)]
fn v6(context: &SockAddrContext) -> Address {
    let word = |index: usize| {
        // SAFETY: the pointer is to a field of the context that the kernel passed to this program.
        u64::from(u32::from_be(unsafe { read_volatile(&raw const (*context.sock_addr).user_ip6[index]) }))
    };
    Address { high: word(0) << 32 | word(1), low: word(2) << 32 | word(3) }
}

#[inline(always)]
fn turn(context: &SockAddrContext, address: Address, port: u16) -> i32 {
    if gateway_owner(address) != 0 {
        // SAFETY: the pointer is to a field of the context that the kernel passed to this program.
        unsafe { write_volatile(&raw mut (*context.sock_addr).user_port, port.to_be().into()) };
    }
    GO_ON
}

/// Returns the marks of the current thread, and notes the socket if it is one of an approved command.
#[inline(always)]
fn note_marks(context: &SockAddrContext) -> Marks {
    // SAFETY: the helper has no preconditions.
    let run = unsafe { helper::bpf_get_current_ancestor_cgroup_id(layout!(run_level) as i32) };
    let marks = marks::current(run);
    if marks.serial() != 0 {
        // SAFETY: the helper is given this program's own context.
        marks::note_socket(unsafe { helper::bpf_get_socket_cookie(context.sock_addr.cast()) }, marks);
    }
    marks
}

/// `name` lays out the socket address of a source with port zero, as little-endian words.
#[inline(always)]
fn connect<const N: usize>(context: &SockAddrContext, address: Address, name: impl Fn(u32) -> [u32; N]) -> i32 {
    let marks = note_marks(context);
    if marks != Marks::default() && gateway_owner(address) != 0 {
        let mut name = name(marks.source().to_be());
        // SAFETY: the helper is given this program's own context, and the size of the address.
        let failed = unsafe {
            helper::bpf_bind(context.sock_addr, name.as_mut_ptr().cast(), (size_of_val(&name) as u16).into())
        };
        // A socket that is bound already would pass for one of an unmarked process.
        if failed != 0 && marks.programs() != 0 {
            return REFUSE;
        }
    }
    turn(context, address, address.low as u16)
}

#[cgroup_sock_addr(connect4)]
pub fn gateway_connect4(context: SockAddrContext) -> i32 {
    connect(&context, v4(&context), |source| [Sock::AF_INET.into(), source, 0, 0])
}

/// An IPv6 socket can connect to an IPv4-mapped address. Unconnected sends to such an address go to [`gateway_send`].
#[cgroup_sock_addr(connect6)]
pub fn gateway_connect6(context: SockAddrContext) -> i32 {
    connect(&context, v6(&context), |source| [Sock::AF_INET6.into(), 0, 0, 0, 0xffff_u32.to_be(), source, 0])
}

#[cgroup_sock_addr(sendmsg4)]
pub fn gateway_send(context: SockAddrContext) -> i32 {
    let address = v4(&context);
    let marks = note_marks(&context);
    if marks != Marks::default() && gateway_owner(address) != 0 {
        // SAFETY: the pointer is to a field of the context that the kernel passed to this program.
        unsafe { write_volatile(&raw mut (*context.sock_addr).msg_src_ip4, marks.source().to_be()) };
    }
    turn(&context, address, address.low as u16)
}

/// Rewrites the source port of a reply to 53, because resolvers drop a reply from any port but the one they queried.
#[cgroup_sock_addr(recvmsg4)]
pub fn gateway_receive(context: SockAddrContext) -> i32 {
    turn(&context, v4(&context), DNS_PORT)
}

#[cgroup_sock_addr(recvmsg6)]
pub fn gateway_receive6(context: SockAddrContext) -> i32 {
    turn(&context, v6(&context), DNS_PORT)
}
