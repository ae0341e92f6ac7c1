//! What the enforcer and the broker exchange.

use std::collections::BTreeMap;
use std::net::IpAddr;

use agsh_policy::{Grant, HostName};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::ending::Ending;
use crate::limit::Limit;
use crate::run::{RunId, RunRecord};
use crate::settings::Settings;

/// The message to a broker that follows its TCP listeners. It comes with the listeners of the human door and the agent door.
#[derive(Serialize, Deserialize)]
pub struct BrokerInit {
    /// The runs that batches will soon tell of. The doors stay shut until they have.
    pub live: Vec<RunId>,
    /// What systemd gave the services, by name.
    pub credentials: BTreeMap<String, String>,
    pub settings: Settings,
    pub has_listeners: bool,
}

/// News for the broker, to be logged in the order of these fields. The enforcer repeats whatever a
/// broker did not acknowledge, so each part carries enough for the broker to spot a repeat.
#[derive(Default, Serialize, Deserialize)]
pub struct Batch {
    pub started: Vec<RunRecord>,
    pub regranted: Vec<(RunId, Vec<Grant>)>,
    /// Tells one ring buffer from a later one, whose positions start again.
    pub ring: u64,
    pub events: Vec<RawEvent>,
    /// Later events, of runs that someone waits for. There are none without `events`.
    pub ahead: Vec<RawEvent>,
    pub tallies: Vec<(RunId, Counters)>,
    pub ended: Vec<(RunId, Ending)>,
    /// In every batch for as long as it lasts.
    pub hook_fault: Option<HookFault>,
    /// By number: how each [`FromBroker::Regrant`] went, and each [`FromBroker::Sync`] whose events are now all told.
    pub answers: Vec<(u64, Result<(), String>)>,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub enum Purpose {
    /// To be logged, and then acknowledged.
    #[default]
    News,
    /// Only `regranted` and `answers`, while the last batch cannot be logged. So a grant can be revoked on a full disk.
    Answers,
    /// Nothing but that the services are stopping in good order.
    Stop,
}

/// Why the hooks cannot be relied on. Meanwhile the enforcer keeps every run of the bpf tier frozen.
#[derive(Clone, Serialize, Deserialize)]
pub struct HookFault {
    pub reason: String,
    /// Whether the broker has yet to log it, and to pause those runs.
    pub is_new: bool,
}

#[derive(Serialize, Deserialize)]
pub struct RawEvent {
    /// Grows from each event of a ring to the next.
    pub position: u64,
    /// An [`agsh_common::event::Record`] and its name.
    pub bytes: ByteBuf,
}

/// A run's counters since it started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub lost_denied: u64,
    pub lost_allowed: u64,
    /// How often each limit was hit.
    pub limits: BTreeMap<Limit, u64>,
}

#[derive(Serialize, Deserialize)]
pub enum FromBroker {
    /// The last batch is in the log.
    Logged,
    /// It is not, for this reason, and the broker goes on trying.
    Stalled(String),
    /// The broker has had nothing to do for a while, and has shut its door. It takes no further batch.
    Idle,
    /// Asks for the events so far and the tally, of this run or of all.
    Sync {
        number: u64,
        run: Option<RunId>,
    },
    /// It is done by the time that a later [`Self::Sync`] is answered.
    Pause {
        run: RunId,
        paused: bool,
    },
    Kill(RunId),
    /// It is done by the time that a later [`Self::Sync`] is answered.
    Admit(Admit),
    Regrant {
        number: u64,
        run: RunId,
        change: Change,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Change {
    Add(Grant),
    /// Ends the grant with this id now.
    End(String),
}

/// Asks that a run may reach the addresses that one of its names has.
#[derive(Serialize, Deserialize)]
pub struct Admit {
    pub run: RunId,
    pub name: HostName,
    pub addresses: Vec<IpAddr>,
    /// TCP ports of the name that only the proxy may reach.
    pub proxied_ports: Vec<u16>,
    pub seconds: u64,
}
