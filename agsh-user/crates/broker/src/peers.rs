//! Identifies the peer of a connection to the human door, and keeps runs out whatever token they hold.
//!
//! The floor keeps runs from the TCP listeners too, but only runs that started while the listener was open, and only at
//! the addresses that the host had then.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use agsh_base::error::{Error, Result};
use agsh_base::fairness::Holder;
use agsh_ipc::run::{RunRecord, Tier};
use agsh_landlock::ports::Ports;
use agsh_sys::peer::{self, Peer};
use agsh_sys::tcp_peer::TcpPeer;

use crate::control::ControlApi;
use crate::error::ControlError;
use crate::principal::{NOT_FOR_RUNS, Principal, RemotePeer, name_of};

impl ControlApi {
    /// Authenticates the process at the other end of the Unix socket `peer`. A process inside a run is refused.
    pub fn local_principal(&self, peer: BorrowedFd<'_>) -> Result<Principal, ControlError> {
        let peer = Peer::of(peer).map_err(|error| ControlError::Denied(error.to_string()))?;
        if peer.sandbox_name().is_some() || self.0.runs.find(|run| run.contains_process(&peer)).is_some() {
            return Err(ControlError::Denied(NOT_FOR_RUNS.into()));
        }
        Ok(Principal::new(peer.uid, name_of(peer.uid)?, &[&peer.groups[..], &[peer.gid]].concat()))
    }

    /// Asks the kernel who owns the TCP connection from `far` to `near`. Returns the peer and whose quota it counts
    /// against. This function blocks.
    pub fn remote_peer(&self, near: SocketAddr, far: SocketAddr) -> (RemotePeer, Holder) {
        let address = SocketAddr::new(far.ip().to_canonical(), far.port());
        let peer = TcpPeer::of(near, far);
        let holder = if let Ok(Some(peer)) = &peer { Holder::User(peer.uid) } else { Holder::Address(address.ip()) };
        let checked = match peer {
            Ok(Some(peer)) => self.rule_out_runs(&peer, near.port()),
            Ok(None) => Ok(()),
            Err(error) => Err(error),
        };
        (RemotePeer { address, denial_reason: checked.err().map(|error| error.to_string()) }, holder)
    }

    fn rule_out_runs(&self, peer: &TcpPeer, port: u16) -> Result<()> {
        // The broker's own connections are refused too, since it makes HTTP requests on behalf of runs.
        let is_the_broker = peer.uid == nix::unistd::geteuid().as_raw() && peer.is_held_by_this_process()?;
        if is_the_broker || peer.cgroup_id.is_some_and(peer::is_sandbox_cgroup) {
            return Err(Error::new(NOT_FOR_RUNS));
        }
        for run in self.0.runs.live().iter().map(|run| run.record()).filter(|run| run.uid == peer.uid) {
            let is_in_doubt = match run.tier {
                Tier::Bpf if peer.cgroup_id == run.cgroup_id => return Err(Error::new(NOT_FOR_RUNS)),
                Tier::Bpf => peer.cgroup_id.is_none(),
                Tier::Landlock => has_port_open(run, port),
            };
            if is_in_doubt {
                return Err(Error::new(format!(
                    "this door is for people, and the kernel cannot tell {}'s connections from those of their run {}, \
                     which can reach this port; end that run, or use the command line",
                    run.user, run.id
                )));
            }
        }
        Ok(())
    }
}

/// Whether a run of the Landlock tier can connect to `port`. If its rules cannot be worked out, the answer is yes.
fn has_port_open(record: &RunRecord, port: u16) -> bool {
    Ports::new(&record.sealed, record.gateway.as_ref().map(|gateway| gateway.address))
        .map_or(true, |ports| ports.is_open(port))
}
