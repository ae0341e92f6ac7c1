//! What the enforcer exchanges with callers and with the broker.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddrV4};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::home::Home;
use crate::os::peer::{Peer, ProcessId};
use crate::policy::{Grant, HostName, Sealed, placeholder};
use crate::worker::messages::{DefaultLimits, Ending, Limit};

/// How much of a run's command the log keeps.
pub const MAX_COMMAND_BYTES: usize = 256 << 10;

/// How long a service may say nothing before whoever waits for it gives up.
pub const SILENCE: Duration = Duration::from_secs(10);

/// Starts the first entry of `not_enforced` for a run of the Landlock tier that has no mounts of its own.
pub const NO_NAMESPACE: &str = "this host allows no user namespace";

/// A run's name: twelve hex digits, and so safe in a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RunId([u8; 6]);

impl RunId {
    pub fn random() -> std::io::Result<Self> {
        let mut bytes = [0; 6];
        getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(error.to_string()))?;
        Ok(Self(bytes))
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut bytes = [0; 6];
        hex::decode_to_slice(text, &mut bytes).ok().map(|()| Self(bytes))
    }

    pub fn directory(self, home: &Home) -> PathBuf {
        home.runs().join(self.to_string())
    }

    /// What a run of the Landlock tier has in place of a private `/tmp`.
    pub fn temporary_directory(self) -> PathBuf {
        format!("/tmp/agsh-{self}").into()
    }

    /// The certificates that the run's programs trust, if it has a proxy.
    pub fn trust_file(self, home: &Home) -> PathBuf {
        home.trust().join(format!("{self}.pem"))
    }

    /// Where the run's worker lends the broker the sockets of its [`Gateway`].
    pub fn gateway_socket(self, home: &Home) -> PathBuf {
        self.directory(home).join("gate")
    }

    /// A file with a byte for each descendant that the run has ever had.
    pub fn spawn_tally(self, home: &Home) -> PathBuf {
        self.directory(home).join("spawned")
    }

    pub fn spawned(self, home: &Home) -> u64 {
        std::fs::metadata(self.spawn_tally(home)).map_or(0, |file| file.len())
    }

    /// Where the run's worker takes calls from the broker.
    pub fn worker_socket(self, home: &Home) -> PathBuf {
        self.directory(home).join("sock")
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&crate::hash::to_hex(&self.0))
    }
}

/// What holds a run to its manifest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Tier {
    /// BPF-LSM programs, which keep every promise.
    #[default]
    Bpf,
    /// Landlock, which needs no root and holds less.
    Landlock,
}

impl Tier {
    pub fn name(self) -> &'static str {
        match self {
            Self::Bpf => "bpf",
            Self::Landlock => "landlock",
        }
    }
}

/// Where the programs of the bpf tier are attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Attachment {
    /// To LSM hooks, which takes `bpf` in the list of active LSMs.
    Lsm,
    /// To the functions that call those hooks, which takes a kernel that is not preemptible.
    SecurityFunctions,
}

impl Attachment {
    pub fn name(self) -> &'static str {
        match self {
            Self::Lsm => "lsm",
            Self::SecurityFunctions => "security_functions",
        }
    }
}

/// An agent identity. Its user is the run's, or else root, who shares some with all.
#[derive(Clone, Serialize, Deserialize)]
pub struct Agent {
    pub uid: u32,
    pub name: String,
}

/// The one request on a connection to the launch socket.
#[derive(Serialize, Deserialize)]
pub enum Request {
    Launch(Box<Launch>),
    /// Asks for [`Reply::Checked`].
    Check,
    /// Asks for [`Reply::Kept`].
    Keep(Box<Warrant>),
    /// From the broker, about a warrant of the user `uid`.
    Warrant {
        uid: u32,
        id: RunId,
        order: Use,
    },
}

/// A launch for later. It is stored, so it and its parts may only gain fields that have a default.
#[derive(Serialize, Deserialize)]
pub struct Warrant {
    pub launch: Launch,
    /// For the deputy. The enforcer does not look into it.
    pub terms: String,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Use {
    /// Works once for each. Asks for [`Reply::Claimed`].
    Claim,
    /// Asks for [`Reply::Done`], with the line to a deputy.
    Summon,
    Drop,
}

#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub sealed: Sealed,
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
    pub recording: Option<crate::policy::Recording>,
    /// The call of `spawn_agent` that this is for, or zero.
    pub call_id: u64,
    /// How long that call lets the caller wait for room.
    pub wait_for_room: Option<Duration>,
}

/// The run that started a child, and by which call.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Lineage {
    pub run: RunId,
    pub call_id: u64,
    /// The child is the cage of that run's own command.
    pub is_engine: bool,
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
    /// Refused for now, because the broker has said nothing for [`SILENCE`].
    BrokerSilent,
    Checked(Vec<Check>),
    Kept(RunId),
    Claimed(Box<Launch>),
    Done,
}

#[derive(Serialize, Deserialize)]
pub struct Started {
    pub run: RunId,
    pub not_enforced: Vec<String>,
    pub gateway: Option<Gateway>,
    /// For a child, whose caller has neither.
    pub settled: Option<(Box<Sealed>, Tier)>,
    /// Another [`Reply::Started`] follows, for the cage in which the command is to run.
    pub has_engine: bool,
}

/// Where a run's programs reach its resolver and its proxy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gateway {
    pub address: SocketAddrV4,
    /// What the proxy asks of a client, in a tier that cannot keep other processes away from it.
    pub password: Option<String>,
}

impl Gateway {
    /// What a run's programs take for the key of its model.
    pub fn model_key(&self) -> String {
        placeholder(&self.password.as_ref().map_or_else(|| "model".into(), |password| format!("model-{password}")))
    }
}

/// One thing that enforcement needs of the host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub ok: bool,
    pub detail: String,
    pub fix: Option<String>,
}

/// A live run, as it is kept on disk for services that start later.
#[derive(Clone, Serialize, Deserialize)]
pub struct RunRecord {
    pub version: u32,
    pub id: RunId,
    pub uid: u32,
    pub user: String,
    pub tier: Tier,
    pub attachment: Option<Attachment>,
    pub cgroup_id: Option<u64>,
    pub worker: ProcessId,
    /// The process that started it.
    pub caller: ProcessId,
    pub command: Vec<String>,
    pub scope: BTreeMap<String, String>,
    pub agent: Option<Agent>,
    pub sealed: Sealed,
    pub mountinfo: ByteBuf,
    pub not_enforced: Vec<String>,
    pub started_unix_nano: i64,
    pub parent: Option<Lineage>,
    /// With those that have ended since the last was added.
    pub grants: Vec<Grant>,
    pub gateway: Option<Gateway>,
    /// Whether its `[engine]` is for its children, as a plan's is. Any other run's verbs must not gain those rights.
    pub lends_engine: bool,
    #[serde(default)]
    pub default_limits: DefaultLimits,
}

impl RunRecord {
    pub const VERSION: u32 = 1;

    /// Whether a run of the Landlock tier can connect to `port`. In doubt, it can.
    pub fn has_port_open(&self, port: u16) -> bool {
        super::cage::landlock_net::Ports::new(&self.sealed, self.gateway.as_ref().map(|gateway| gateway.address))
            .map_or(true, |ports| ports.is_open(port))
    }

    pub fn is_engine(&self) -> bool {
        self.parent.is_some_and(|lineage| lineage.is_engine)
    }

    pub fn parent_id(&self) -> Option<RunId> {
        self.parent.map(|lineage| lineage.run)
    }

    /// Whether `peer` is one of this run's processes.
    pub fn holds(&self, peer: &Peer) -> bool {
        match self.tier {
            Tier::Bpf => peer.caged_in().and_then(RunId::parse) == Some(self.id),
            // The worker adopts every orphan, so nothing that it started can stop being its descendant.
            Tier::Landlock => peer.process == self.worker || peer.ancestors.contains(&self.worker),
        }
    }
}

/// The message to a broker that follows its TCP listeners. It comes with the listeners of the human door and the agent door.
#[derive(Serialize, Deserialize)]
pub struct Welcome {
    /// The runs that batches will soon tell of. The doors stay shut until they have.
    pub live: Vec<RunId>,
    /// What systemd gave the services, by name.
    pub credentials: BTreeMap<String, String>,
    pub settings: crate::settings::Settings,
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
    pub tallies: Vec<(RunId, Tally)>,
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
pub struct Tally {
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
