//! A live run: its id, its tier, and the record that the enforcer keeps of it.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddrV4;
use std::path::PathBuf;

use agsh_base::hash;
use agsh_base::home::Home;
use agsh_policy::http::placeholder;
use agsh_policy::{Grant, SealedManifest};
use agsh_sys::peer::{Peer, ProcessId};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::limit::DefaultLimits;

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
    pub fn spawn_count_file(self, home: &Home) -> PathBuf {
        self.directory(home).join("spawned")
    }

    pub fn spawned(self, home: &Home) -> u64 {
        std::fs::metadata(self.spawn_count_file(home)).map_or(0, |file| file.len())
    }

    /// Where the run's worker takes calls from the broker.
    pub fn worker_socket(self, home: &Home) -> PathBuf {
        self.directory(home).join("sock")
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&hash::to_hex(&self.0))
    }
}

/// What holds a run to its manifest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tier {
    /// BPF-LSM programs, which keep every promise.
    #[default]
    Bpf,
    /// Landlock, which needs no root and holds less.
    Landlock,
}

impl Tier {
    pub fn parse(name: &str) -> Option<Self> {
        [Self::Bpf, Self::Landlock].into_iter().find(|known| known.name() == name)
    }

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

/// The run that started a child, and by which call.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ParentRun {
    pub run: RunId,
    pub call_id: u64,
    /// The child is the cage of that run's own command.
    pub is_engine: bool,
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
    pub sealed: SealedManifest,
    pub mountinfo: ByteBuf,
    pub not_enforced: Vec<String>,
    pub started_unix_nano: i64,
    pub parent: Option<ParentRun>,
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

    pub fn is_engine(&self) -> bool {
        self.parent.is_some_and(|lineage| lineage.is_engine)
    }

    pub fn parent_id(&self) -> Option<RunId> {
        self.parent.map(|lineage| lineage.run)
    }

    /// Whether `peer` is one of this run's processes.
    pub fn holds(&self, peer: &Peer) -> bool {
        match self.tier {
            Tier::Bpf => peer.sandbox_name().and_then(RunId::parse) == Some(self.id),
            // The worker adopts every orphan, so nothing that it started can stop being its descendant.
            Tier::Landlock => peer.process == self.worker || peer.ancestors.contains(&self.worker),
        }
    }
}

impl RunRecord {
    pub fn grants_at(&self, nanos: u64) -> Vec<&Grant> {
        self.grants.iter().filter(|grant| grant.holds_at(nanos)).collect()
    }
}
