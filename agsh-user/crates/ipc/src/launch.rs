//! The requests on the enforcer's launch and spawn sockets, and its replies.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use agsh_base::text;
use agsh_policy::{Recording, SealedManifest};
use serde::{Deserialize, Serialize};

use crate::check::Check;
use crate::run::{Agent, Gateway, RunId, Tier};

/// How much of a run's command the log keeps.
pub const MAX_COMMAND_BYTES: usize = 256 << 10;

/// How long a client waits without any message from a service before it gives up.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);

/// A request on the launch socket. Each connection carries exactly one.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Starts a run. The reply is [`Reply::Started`].
    Launch(Box<Launch>),
    /// Runs the checks of `agsh doctor`. The reply is [`Reply::Checked`].
    Check,
    /// Stores a launch for later. The reply is [`Reply::Stored`].
    Store(Box<StoredLaunch>),
    /// Acts on a stored launch of the user `uid`. Only the broker may send this.
    StoredLaunch { uid: u32, id: RunId, action: StoredLaunchAction },
    /// Starts the helper of [`crate::changes`] as the user `uid`. Only the broker may send this. The reply is
    /// [`Reply::Done`], and carries the socket to that process.
    ReadChanges { uid: u32 },
    /// Tells of a run that the caller itself has refused, for the log. The reply is [`Reply::Done`].
    ReportRefusal { attempt: Attempt, reason: String },
}

/// What the log says about a run that was refused.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Attempt {
    pub command: Vec<String>,
    pub workspace: String,
}

impl Attempt {
    /// Keeps only whole words of a long command, since a part of a credential would not be recognized.
    pub fn new(command: &[String], workspace: &Path) -> Self {
        const MAX_BYTES: usize = 8 << 10;
        let mut bytes = 0;
        let fits = |word: &&String| {
            bytes += word.len() + size_of::<String>();
            bytes <= MAX_BYTES
        };
        Self {
            command: command.iter().take_while(fits).cloned().collect(),
            workspace: text::clip(&text::from_os(workspace)),
        }
    }
}

/// A launch that is kept on disk for a trigger or for chat. Since stored files outlast upgrades, this type and its
/// parts may only gain fields that have a default.
#[derive(Serialize, Deserialize)]
pub struct StoredLaunch {
    pub launch: Launch,
    /// What the unattended launcher needs besides the launch. The enforcer does not parse it.
    #[serde(rename = "terms")]
    pub spec: String,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum StoredLaunchAction {
    /// Keeps the stored launch from expiring, and returns it in [`Reply::Claimed`]. Each can be claimed only once.
    Claim,
    /// Starts an unattended launcher for it. The reply is [`Reply::Done`], and carries the socket to that process.
    Start,
    /// Deletes it. The reply is [`Reply::Done`].
    Drop,
}

/// A request to start a run with a manifest that the caller has sealed.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub sealed: SealedManifest,
    pub tier: Tier,
    /// A copy of the command for the log. The command that is executed goes straight from the caller to the worker.
    pub command: Vec<String>,
    pub scope: BTreeMap<String, String>,
    /// The agent identity that the run claims. The broker checks the claim.
    pub agent: Option<Agent>,
    /// Whether the run needs a pty.
    pub terminal: bool,
    /// Whether the command is an engine, which gets a sandbox of its own if the manifest has an `[engine]`.
    pub is_engine: bool,
}

/// A request to start a child run, which a process inside a run sends on the spawn socket. Each connection carries
/// exactly one.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Spawn {
    /// The name and the text of the child's manifest.
    pub manifest: Option<(String, String)>,
    pub roles: Vec<String>,
    pub workspace: PathBuf,
    pub command: Vec<String>,
    pub scope: BTreeMap<String, String>,
    pub terminal: bool,
    /// What to record of the child. A child records at least as much as its parent.
    pub recording: Option<Recording>,
    /// The id of the `spawn_agent` call that asked for the child, or zero.
    pub call_id: u64,
    /// How long that call lets the caller keep retrying while it gets [`Reply::Full`].
    pub wait_for_room: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// The run has started. The message carries one descriptor, which is the caller's socket to the worker.
    Started(Started),
    /// Follows `Started`, once the run's end is in the log and the run has been cleaned up.
    Ended,
    /// A heartbeat, sent every few seconds until there is another reply.
    #[serde(rename = "Working")]
    Heartbeat,
    Refused(String),
    /// Refused for now, by a limit on how many runs there are or how fast they start.
    Full(String),
    /// Refused for now, because the services are stopping or overloaded, or something changed during the start.
    Unavailable(String),
    /// Refused for now, because the broker has sent nothing for [`SILENCE_TIMEOUT`].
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
    /// The sealed manifest and the tier. Set only for a child, whose caller did not seal it.
    #[serde(rename = "settled")]
    pub child_manifest: Option<(Box<SealedManifest>, Tier)>,
    /// Whether a second [`Reply::Started`] follows, for the engine's sandbox, in which the command is to run.
    pub has_engine: bool,
    /// The local servers. After the engine's, one more [`Reply::Started`] follows for the sandbox of each.
    #[serde(default)]
    pub servers: Vec<String>,
}
