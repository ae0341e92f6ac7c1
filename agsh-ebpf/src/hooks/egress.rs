//! The final check on a run's outgoing packets.
//!
//! `sendmmsg` skips the hook `socket_sendmsg` for a message with the same address as the previous one, and such a
//! message can carry a source route. This program, which is attached to the parent cgroup of all runs, drops those
//! packets. It also marks the packets that are addressed to the run's own gateway.

use agsh_common::net::Address;
use agsh_common::run::PARENT_LEVEL;
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::cgroup_skb;
use aya_ebpf::programs::SkBuffContext;

use super::gateway;
use crate::names::gateway_owner;
use crate::{report, sandbox};

const DROP: i32 = 0;
const PASS: i32 = 1;
/// The first byte of an IPv4 header without options: version 4, and a length of five words.
const PLAIN_IPV4: u8 = 0x45;
/// The IPv6 next-header value of a routing header. Setting either of the two headers that can precede it needs a
/// capability, so only the first header is checked.
const ROUTING_HEADER: u8 = 43;

#[cgroup_skb]
pub fn egress(packet: SkBuffContext) -> i32 {
    // SAFETY: the helper is given this program's own packet.
    let run = || unsafe { helper::bpf_skb_ancestor_cgroup_id(packet.skb.skb, PARENT_LEVEL + 1) };
    match packet.load::<[u8; 20]>(0) {
        Ok([PLAIN_IPV4, .., a, b, c, d]) => {
            let owner = gateway_owner(Address::v4(u32::from_be_bytes([a, b, c, d])));
            if owner != 0 && owner == run() {
                gateway::stamp(&packet);
            }
            return PASS;
        }
        Ok([0x60..=0x6f, _, _, _, _, _, next, ..]) if next != ROUTING_HEADER => return PASS,
        _ => {}
    }
    // This program has no current process to name in an event, so the denial is only counted.
    if let Some(state) = sandbox::state(run()) {
        report::count(&mut state.lost_denied);
    }
    DROP
}
