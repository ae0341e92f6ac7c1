//! The final check on a run's outgoing packets.
//!
//! `sendmmsg` skips the hook `socket_sendmsg` for a message with the same address as the previous one, and such a
//! message can carry a source route. This program, which is attached to the parent cgroup of all runs, drops those
//! packets. It also marks the packets that are addressed to the run's own gateway.
//!
//! After a switch, it drops the packets to peers that the switch has taken. A check at the system call would not do:
//! another thread can read a file into the buffer of a send that has passed it.

use agsh_common::marks::Marks;
use agsh_common::net::{Address, NetRequest, flag};
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::cgroup_skb;
use aya_ebpf::programs::SkBuffContext;

use super::gateway;
use crate::kernel::{Sock, layout};
use crate::names::gateway_owner;
use crate::sandbox::Sandbox;
use crate::{layers, marks, net_layers, report, sandbox};

const DROP: i32 = 0;
const PASS: i32 = 1;
/// The first byte of an IPv4 header without options: version 4, and a length of five words.
const PLAIN_IPV4: u8 = 0x45;
/// The IPv6 next-header value of a routing header. Setting either of the two headers that can precede it needs a
/// capability, so only the first header is checked.
const ROUTING_HEADER: u8 = 43;
/// The offsets of the source and the destination in each header, and the headers' lengths.
const IPV4_SOURCE: usize = 12;
const IPV6_SOURCE: usize = 8;
const IPV6_DESTINATION: usize = 24;
const IPV4_BYTES: usize = 20;
const IPV6_BYTES: usize = 40;

#[cgroup_skb]
pub fn egress(packet: SkBuffContext) -> i32 {
    // SAFETY: the helper is given this program's own packet.
    let run = || unsafe { helper::bpf_skb_ancestor_cgroup_id(packet.skb.skb, layout!(run_level) as i32) };
    match packet.load::<[u8; 20]>(0) {
        Ok([PLAIN_IPV4, _, _, _, _, _, _, _, _, protocol, _, _, s1, s2, s3, s4, a, b, c, d]) => {
            let destination = Address::v4(u32::from_be_bytes([a, b, c, d]));
            let owner = gateway_owner(destination);
            if owner == 0 || owner != run() {
                return after_switches(&packet, run(), protocol, destination);
            }
            // A control message can set a datagram's source, which tells the gateway the sender's marks.
            let claimed = Marks::of_source(Address::v4(u32::from_be_bytes([s1, s2, s3, s4])));
            if u16::from(protocol) != Sock::IPPROTO_UDP || is_true_of_sender(owner, claimed) {
                gateway::stamp(&packet);
            }
            return PASS;
        }
        Ok([0x60..=0x6f, _, _, _, _, _, next, ..]) if next != ROUTING_HEADER => {
            let Ok([high, low]) = packet.load::<[u64; 2]>(IPV6_DESTINATION) else { return DROP };
            return after_switches(&packet, run(), next, Address { high: u64::from_be(high), low: u64::from_be(low) });
        }
        _ => {}
    }
    // This program has no current process to name in an event, so the denial is only counted.
    if let Some(state) = sandbox::state(run()) {
        report::count(&mut state.lost_denied);
    }
    DROP
}

/// Whether the sender of a datagram has these layers, and this serial number if there is one.
#[inline(always)]
fn is_true_of_sender(run: u64, claimed: Marks) -> bool {
    let marks = marks::current(run);
    claimed == marks || claimed == Marks::new(marks.programs(), 0)
}

#[inline(always)]
fn after_switches(packet: &SkBuffContext, run: u64, protocol: u8, destination: Address) -> i32 {
    if sandbox::table(run).is_none_or(|table| layers::thrown(table, run) == 0) {
        return PASS;
    }
    let protocol = match protocol.into() {
        Sock::IPPROTO_TCP => flag::TCP,
        Sock::IPPROTO_UDP => flag::UDP,
        _ => return DROP,
    };
    // SAFETY: the helper is given this program's own packet.
    let marks = marks::of_socket(run, unsafe { helper::bpf_get_socket_cookie(packet.skb.skb.cast()) });
    let Some(table) = sandbox::table(sandbox::key_now(run, marks.serial())) else { return DROP };
    let is_v4 = packet.load::<u8>(0) == Ok(PLAIN_IPV4);
    let Ok(port) = packet.load::<u16>(if is_v4 { IPV4_BYTES } else { IPV6_BYTES } + 2) else { return DROP };
    let request = NetRequest::connect(protocol, destination, u16::from_be(port));
    let is_allowed = !net_layers::on_open(Sandbox { run, table }, marks, &request).is_denied()
        || (destination.is_loopback() && receiver(packet, protocol, is_v4) == run);
    if is_allowed { PASS } else { DROP }
}

/// Returns the run that has the socket which will get a packet to loopback, or zero.
#[inline(never)]
fn receiver(packet: &SkBuffContext, protocol: u32, is_v4: bool) -> u64 {
    const CURRENT_NAMESPACE: u64 = u64::MAX;
    // In a header without options, the addresses and the ports lie together as `bpf_sock_tuple` has them.
    let mut tuple = [0_u32; 9];
    let (skb, tuple) = (packet.skb.skb.cast(), tuple.as_mut_ptr());
    let (start, end) = if is_v4 { (IPV4_SOURCE, IPV4_BYTES + 4) } else { (IPV6_SOURCE, IPV6_BYTES + 4) };
    let len = (end - start) as u32;
    // SAFETY: the helpers are given this program's own packet and a buffer of at least `len` bytes, and the socket is
    // released once.
    unsafe {
        if helper::bpf_skb_load_bytes(skb, start as u32, tuple.cast(), len) != 0 {
            return 0;
        }
        let sock = if protocol == flag::TCP {
            helper::bpf_sk_lookup_tcp(skb, tuple.cast(), len, CURRENT_NAMESPACE, 0)
        } else {
            helper::bpf_sk_lookup_udp(skb, tuple.cast(), len, CURRENT_NAMESPACE, 0)
        };
        if sock.is_null() {
            return 0;
        }
        let run = helper::bpf_sk_ancestor_cgroup_id(sock.cast(), layout!(run_level) as i32);
        helper::bpf_sk_release(sock.cast());
        run
    }
}
