//! The messages between the enforcer and the broker. Both are always of the same build.

use std::collections::BTreeMap;
use std::net::IpAddr;

use agsh_policy::{Grant, HostName, List};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::ending::Ending;
use crate::launch::Attempt;
use crate::limit::Limit;
use crate::run::{RunId, RunRecord};
use crate::settings::Settings;
use crate::signing::{Link, SignedHead};

/// The enforcer's second message to a new broker, after the [`Network`](crate::settings::Network). It carries the
/// listeners of the human door and the agent door, in that order.
#[derive(Serialize, Deserialize)]
pub struct BrokerInit {
    /// The live runs, whose records the first batches will bring. The broker accepts no connection until it has them
    /// all.
    pub live: Vec<RunId>,
    /// The credentials that systemd passed to the services, by name.
    pub credentials: BTreeMap<String, String>,
    pub settings: Settings,
    /// Whether there is any TCP listener.
    pub has_listeners: bool,
}

/// Updates for the broker, to be logged in the order of these fields. The enforcer resends whatever a broker did not
/// acknowledge, so each part carries enough for the broker to recognize a duplicate.
#[derive(Default, Serialize, Deserialize)]
pub struct Batch {
    pub started: Vec<RunRecord>,
    /// Each run whose grants have changed, with all the grants that it has after the change.
    pub regranted: Vec<(RunId, Vec<Grant>)>,
    /// Each run to which the host's floor has added lists, with all of them.
    pub floors: Vec<(RunId, Vec<List>)>,
    pub refused: Vec<Refused>,
    /// The latest signature on the log, if this broker has not been sent it.
    pub signed: Option<SignedHead>,
    /// The switches that are thrown in the kernel, and that this broker has not been told of.
    pub thrown: Vec<Thrown>,
    /// Identifies the ring buffer that the events came from. A new ring buffer starts its positions again.
    pub ring: u64,
    /// The next events of the ring buffer, in order.
    pub events: Vec<RawEvent>,
    /// Events from further on in the ring buffer, of runs that someone is waiting for. It is empty if `events` is.
    pub ahead: Vec<RawEvent>,
    /// The counters of each run for which they have changed.
    pub counters: Vec<(RunId, Counters)>,
    pub ended: Vec<(RunId, Ending)>,
    /// Set in every batch of the kind `Log` for as long as the fault lasts.
    pub hook_fault: Option<HookFault>,
    /// Replies to the broker's requests, by request number: the result of each [`FromBroker::Regrant`], and `Ok` for
    /// each [`FromBroker::Sync`] whose events have all been sent.
    pub answers: Vec<(u64, Answer)>,
    pub kind: BatchKind,
}

#[derive(Serialize, Deserialize)]
pub struct Thrown {
    /// The topmost run that has the switch.
    pub run: RunId,
    pub index: usize,
    /// The record and the name of the event that threw it. The record is all zeros if that is not known.
    pub cause: ByteBuf,
}

/// The text is empty, except in the answer to [`FromBroker::SignStatement`].
pub type Answer = Result<String, String>;

/// A run that was not started.
#[derive(Clone, Serialize, Deserialize)]
pub struct Refused {
    pub uid: u32,
    pub parent: Option<RunId>,
    pub attempt: Attempt,
    pub reason: String,
    /// Whether this is the caller's own word.
    pub is_reported: bool,
    pub unix_nano: i64,
    /// How many of the user's earlier refusals were dropped.
    pub skipped: u64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub enum BatchKind {
    /// The broker logs the batch, and then acknowledges it.
    #[default]
    Log,
    /// The batch has only `regranted` and `answers`, and is not acknowledged. It is sent while the previous batch
    /// cannot be logged, so that a grant can be revoked on a full disk.
    Answers,
    /// The batch is empty, and says that the services are shutting down cleanly.
    Stop,
}

/// A reason why the BPF hooks cannot be relied on. While it lasts, the enforcer keeps every run of the bpf tier frozen.
#[derive(Clone, Serialize, Deserialize)]
pub struct HookFault {
    pub reason: String,
    /// Whether the broker still has to log the fault and to pause those runs.
    pub is_new: bool,
}

#[derive(Serialize, Deserialize)]
pub struct RawEvent {
    /// The event's position in the ring buffer, which increases from each event to the next.
    pub position: u64,
    /// The bytes of an `agsh_common::event::Record`, followed by the name that belongs to it.
    pub bytes: ByteBuf,
}

/// A run's counters since it started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// The number of denials whose events were dropped for lack of room in the ring buffer.
    pub lost_denied: u64,
    /// The number of allowed operations whose events were dropped in the same way.
    pub lost_allowed: u64,
    /// How often each limit was hit.
    pub limits: BTreeMap<Limit, u64>,
}

#[derive(Serialize, Deserialize)]
pub enum FromBroker {
    /// Acknowledges the last batch, which is in the log. A new broker also sends this once to say that it has started.
    Logged,
    /// The last batch cannot be logged, for this reason. The broker keeps retrying.
    Stalled(String),
    /// The broker has been idle for a while, and has stopped accepting connections. It takes no further batch.
    Idle,
    /// Asks for all events so far and the current counters, of one run or, with `None`, of every run.
    Sync {
        number: u64,
        run: Option<RunId>,
    },
    /// Pauses or resumes a run. That has taken effect by the time that a later [`Self::Sync`] is answered.
    Pause {
        run: RunId,
        paused: bool,
    },
    Kill(RunId),
    /// Lets a run reach resolved addresses. That has taken effect by the time that a later [`Self::Sync`] is answered.
    AllowAddresses(AllowAddresses),
    /// Changes a run's grants. The result comes in [`Batch::answers`], under `number`.
    Regrant {
        number: u64,
        run: RunId,
        change: Change,
    },
    /// Signs the log's head. The signature comes in [`Batch::signed`], with the answer or before it.
    SignHead {
        number: u64,
        head: Link,
        /// It counts only for the log's first signature, since retention may have been set before that.
        is_pruned: bool,
    },
    /// Signs an in-toto statement for a DSSE envelope. The answer is the key's id, a space, and the signature in hex.
    SignStatement {
        number: u64,
        statement: String,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Change {
    Add(Grant),
    /// Ends the grant with this id now.
    End(String),
    /// Throws the switch with this index, for the run and all that share it.
    Throw(usize),
}

/// Asks the enforcer to let a run reach the addresses that a host name of its manifest resolved to.
#[derive(Serialize, Deserialize)]
pub struct AllowAddresses {
    pub run: RunId,
    pub name: HostName,
    pub addresses: Vec<IpAddr>,
    /// The TCP ports of this name that the run may reach only through the proxy.
    pub proxied_ports: Vec<u16>,
    /// How long the addresses stay reachable.
    pub seconds: u64,
}
