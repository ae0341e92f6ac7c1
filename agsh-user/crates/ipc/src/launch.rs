//! What the enforcer exchanges with callers and with the broker.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use agsh_policy::{Recording, SealedManifest};
use serde::{Deserialize, Serialize};

use crate::check::Check;
use crate::run::{Agent, Gateway, RunId, Tier};

/// How much of a run's command the log keeps.
pub const MAX_COMMAND_BYTES: usize = 256 << 10;

/// How long a service may say nothing before whoever waits for it gives up.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);

/// The one request on a connection to the launch socket.
#[derive(Serialize, Deserialize)]
pub enum Request {
    Launch(Box<Launch>),
    /// Asks for [`Reply::Checked`].
    Check,
    /// Asks for [`Reply::Stored`].
    Store(Box<StoredLaunch>),
    /// From the broker, about a warrant of the user `uid`.
    StoredLaunch {
        uid: u32,
        id: RunId,
        order: StoredLaunchAction,
    },
}

/// A launch for later. It is stored, so it and its parts may only gain fields that have a default.
#[derive(Serialize, Deserialize)]
pub struct StoredLaunch {
    pub launch: Launch,
    /// For the deputy. The enforcer does not look into it.
    pub terms: String,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum StoredLaunchAction {
    /// Works once for each. Asks for [`Reply::Claimed`].
    Claim,
    /// Asks for [`Reply::Done`], with the line to a deputy.
    Start,
    Drop,
}

#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub sealed: SealedManifest,
    pub tier: Tier,
    /// For the log. The command itself goes from the caller to the worker.
    pub command: Vec<String>,
    pub scope: BTreeMap<String, String>,
    /// The agent identity that it claims. The broker checks that.
    pub agent: Option<Agent>,
    /// Whether the run needs a pty.
    pub terminal: bool,
    /// Whether the command gets a cage of its own, if the manifest has an `[engine]`.
    pub is_engine: bool,
}

/// The one request on a connection to the spawn socket, which is for a run's own processes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Spawn {
    /// Its name and its text.
    pub manifest: Option<(String, String)>,
    pub roles: Vec<String>,
    pub workspace: PathBuf,
    pub command: Vec<String>,
    pub scope: BTreeMap<String, String>,
    pub terminal: bool,
    /// It has at least its parent's.
    pub recording: Option<Recording>,
    /// The call of `spawn_agent` that this is for, or zero.
    pub call_id: u64,
    /// How long that call lets the caller wait for room.
    pub wait_for_room: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// Comes with one descriptor, which is the caller's line to the worker.
    Started(Started),
    /// Follows `Started`, once the end is in the log and nothing of the run is left.
    Ended,
    /// Comes every few seconds until there is an answer.
    Working,
    Refused(String),
    /// Refused for now, by a limit on how many runs there are or how fast they start.
    Full(String),
    /// Refused for now, because the services are stopping or overloaded, or something changed during the start.
    Unavailable(String),
    /// Refused for now, because the broker has said nothing for [`SILENCE_TIMEOUT`].
    BrokerSilent,
    Checked(Vec<Check>),
    Stored(RunId),
    Claimed(Box<Launch>),
    Done,
}

#[derive(Serialize, Deserialize)]
pub struct Started {
    pub run: RunId,
    pub not_enforced: Vec<String>,
    pub gateway: Option<Gateway>,
    /// For a child, whose caller has neither.
    pub settled: Option<(Box<SealedManifest>, Tier)>,
    /// Another [`Reply::Started`] follows, for the cage in which the command is to run.
    pub has_engine: bool,
}
