//! Keeps runs from the TCP listeners, whatever token they hold. The floor does that too, but only for runs
//! that started while the listener was open, and only for the addresses that the host had then.

use std::net::SocketAddr;

use super::control::Control;
use super::fairness::Holder;
use super::identities::Visitor;
use super::people::NOT_FOR_RUNS;
use crate::enforcer::messages::Tier;
use crate::error::{Error, Result};
use crate::os::peer;
use crate::os::tcp_peer::TcpPeer;

impl Control {
    /// What the kernel says of the connection from `far` to `near`, and whom to count it against. It blocks.
    pub fn visitor(&self, near: SocketAddr, far: SocketAddr) -> (Visitor, Holder) {
        let address = SocketAddr::new(far.ip().to_canonical(), far.port());
        let peer = TcpPeer::of(near, far);
        let holder = if let Ok(Some(peer)) = &peer { Holder::User(peer.uid) } else { Holder::Address(address.ip()) };
        let barred = peer.and_then(|peer| peer.map_or(Ok(()), |peer| self.rule_out_runs(&peer, near.port())));
        (Visitor { address, barred: barred.err().map(|Error(why)| why) }, holder)
    }

    fn rule_out_runs(&self, peer: &TcpPeer, port: u16) -> Result<()> {
        // The broker makes requests for runs.
        let is_the_broker = peer.uid == nix::unistd::geteuid().as_raw() && peer.is_held_by_this_process()?;
        if is_the_broker || peer.cgroup_id.is_some_and(peer::is_a_cage) {
            return Err(Error(NOT_FOR_RUNS.into()));
        }
        for run in self.0.live().iter().map(|run| run.record()).filter(|run| run.uid == peer.uid) {
            let is_in_doubt = match run.tier {
                Tier::Bpf if peer.cgroup_id == run.cgroup_id => return Err(Error(NOT_FOR_RUNS.into())),
                Tier::Bpf => peer.cgroup_id.is_none(),
                Tier::Landlock => run.has_port_open(port),
            };
            if is_in_doubt {
                return Err(Error(format!(
                    "this door is for people, and the kernel cannot tell {}'s connections from those of their run {}, \
                     which can reach this port; end that run, or use the command line",
                    run.user, run.id
                )));
            }
        }
        Ok(())
    }
}
