//! A live run: its id, its tier, and the record that the enforcer keeps of it.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddrV4;
use std::path::PathBuf;

use agsh_base::home::Home;
use agsh_policy::http::placeholder;
use agsh_policy::{Grant, List, SealedManifest};
use agsh_sys::peer::{Peer, ProcessId};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::limit::DefaultLimits;

/// The prefix of the first entry of `not_enforced`, for a run of the Landlock tier that has no mount namespace.
pub const NO_NAMESPACE: &str = "this host allows no user namespace";

/// What is shown in place of the tier for a run that only observes its manifest, so that nobody takes it for
/// protection.
pub const OBSERVING: &str = "bpf-observe";

/// A run's id. It is written as twelve hex digits, so it is safe to use in a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RunId([u8; 6]);

/// The CA certificates that the programs of a run with a proxy trust.
pub struct TrustFiles {
    pub pem: PathBuf,
    /// The same as a Java key store.
    pub java: PathBuf,
    /// Settings for wget, which name `pem`.
    pub wget: PathBuf,
}

impl RunId {
    pub fn random() -> std::io::Result<Self> {
        let mut bytes = [0; 6];
        getrandom::fill(&mut bytes).map_err(std::io::Error::other)?;
        Ok(Self(bytes))
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut bytes = [0; 6];
        hex::decode_to_slice(text, &mut bytes).ok()?;
        Some(Self(bytes))
    }

    pub fn directory(self, home: &Home) -> PathBuf {
        home.runs().join(self.to_string())
    }

    /// The directory that a run of the Landlock tier uses in place of a private `/tmp`.
    pub fn temporary_directory(self) -> PathBuf {
        format!("/tmp/agsh-{self}").into()
    }

    pub fn trust_files(self, home: &Home) -> TrustFiles {
        let [pem, java, wget] =
            ["pem", "jks", "wgetrc"].map(|extension| home.trust().join(format!("{self}.{extension}")));
        TrustFiles { pem, java, wget }
    }

    /// The socket on which the run's worker passes the sockets of its [`Gateway`] to the broker.
    pub fn gateway_socket(self, home: &Home) -> PathBuf {
        self.directory(home).join("gate")
    }

    /// The file that counts the run's descendants, live or ended. Its length in bytes is the count.
    pub fn spawn_count_file(self, home: &Home) -> PathBuf {
        self.directory(home).join("spawned")
    }

    pub fn spawn_count(self, home: &Home) -> u64 {
        std::fs::metadata(self.spawn_count_file(home)).map_or(0, |file| file.len())
    }

    /// The socket on which the run's worker accepts the broker's connections.
    pub fn worker_socket(self, home: &Home) -> PathBuf {
        self.directory(home).join("sock")
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&agsh_base::hash::to_hex(&self.0))
    }
}

/// The mechanism that enforces a run's manifest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tier {
    /// BPF-LSM programs, which enforce all of a manifest.
    #[default]
    Bpf,
    /// Landlock, which needs no root and enforces only part of a manifest.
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

    /// Returns what is shown as the tier of a run with this manifest.
    pub fn enforcement(self, sealed: &SealedManifest) -> &'static str {
        if sealed.observing.is_some() { OBSERVING } else { self.name() }
    }

    /// The inverse of [`Self::enforcement`].
    pub fn of_enforcement(name: &str) -> Option<Self> {
        if name == OBSERVING { Some(Self::Bpf) } else { Self::parse(name) }
    }
}

/// Where the programs of the bpf tier are attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Attachment {
    /// On LSM hooks. This needs `bpf` in the list of active LSMs.
    Lsm,
    /// On the `security_*` functions that call those hooks. This needs a kernel that is not preemptible.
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

/// An agent identity. `uid` is its owner: the run's user, or root for an identity that is shared with all users.
#[derive(Clone, Serialize, Deserialize)]
pub struct Agent {
    pub uid: u32,
    pub name: String,
}

/// The run that started a child, and the id of the call that did so.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ParentRun {
    pub run: RunId,
    pub call_id: u64,
    /// Whether the child is the parent's engine: the sandbox in which the parent's own command runs.
    pub is_engine: bool,
}

/// The address at which a run's programs reach its resolver and its proxy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gateway {
    pub address: SocketAddrV4,
    /// The proxy's password. Set in the Landlock tier, which cannot keep other processes from connecting.
    pub password: Option<String>,
}

impl Gateway {
    /// Returns the placeholder that the run's programs use as the API key of its model.
    pub fn model_key(&self) -> String {
        match &self.password {
            Some(password) => placeholder(&format!("model-{password}")),
            None => placeholder("model"),
        }
    }
}

/// The record of a live run. It is kept on disk, so that restarted or upgraded services can take the run over.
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
    /// The process that started the run.
    pub caller: ProcessId,
    pub command: Vec<String>,
    pub scope: BTreeMap<String, String>,
    pub agent: Option<Agent>,
    pub sealed: SealedManifest,
    pub mountinfo: ByteBuf,
    pub not_enforced: Vec<String>,
    pub started_unix_nano: i64,
    pub parent: Option<ParentRun>,
    /// The run's grants. One that has ended stays in the list until another is added.
    pub grants: Vec<Grant>,
    pub gateway: Option<Gateway>,
    /// Whether the run's children may have the rights of its `[engine]`, as a plan's do. In any other run, verbs must
    /// not gain those rights by starting a child.
    pub lends_engine: bool,
    #[serde(default)]
    pub default_limits: DefaultLimits,
    /// The lists that the host's floor has gained since the run started.
    #[serde(default)]
    pub added_floor: Vec<List>,
    /// If the run is the sandbox of one of its parent's servers, that server's name.
    #[serde(default)]
    pub server: Option<String>,
    /// The serial number of the latest approval for one command.
    #[serde(default)]
    pub last_serial: u32,
}

impl RunRecord {
    pub const VERSION: u32 = 1;

    pub fn is_engine(&self) -> bool {
        self.parent.is_some_and(|parent| parent.is_engine)
    }

    /// Whether the run is a further sandbox of its parent, for the engine or a server, and so is no child.
    pub fn is_part_of_parent(&self) -> bool {
        self.is_engine() || self.server.is_some()
    }

    pub fn enforcement(&self) -> &'static str {
        self.tier.enforcement(&self.sealed)
    }

    /// Returns the run's manifest with the floor as it is now.
    pub fn with_current_floor(&self) -> SealedManifest {
        let mut sealed = self.sealed.clone();
        sealed.lists.extend(self.added_floor.iter().cloned());
        sealed
    }

    pub fn parent_id(&self) -> Option<RunId> {
        self.parent.map(|parent| parent.run)
    }

    /// Whether `peer` is one of this run's processes.
    pub fn contains_process(&self, peer: &Peer) -> bool {
        match self.tier {
            Tier::Bpf => peer.sandbox_name().and_then(RunId::parse) == Some(self.id),
            // The worker is a subreaper, so a process that it started never stops being its descendant.
            Tier::Landlock => peer.process == self.worker || peer.ancestors.contains(&self.worker),
        }
    }

    /// Returns the grants that are in force for the whole run at `nanos`, a time of `CLOCK_BOOTTIME`.
    pub fn grants_at(&self, nanos: u64) -> Vec<&Grant> {
        self.grants.iter().filter(|grant| grant.holds_at(nanos) && grant.reaches(0)).collect()
    }

    /// Returns the grants that give one command more rights at `nanos`.
    pub fn command_grants_at(&self, nanos: u64) -> impl Iterator<Item = &Grant> {
        self.grants
            .iter()
            .filter(move |grant| grant.holds_at(nanos) && !grant.reaches(0) && grant.requested.has_rights())
    }
}
