//! The sealed manifest: a manifest with its roles and the floor merged in, and every path resolved.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use agsh_common::net::NetRule;
use agsh_patterns::names::HostName;
use agsh_patterns::pattern::{Part, Pattern};
use agsh_patterns::ports::Ports;
use serde::{Deserialize, Serialize};

use crate::model::ceiling::Ceiling;
use crate::model::http::{HttpRule, Purpose};
use crate::model::limits::{Limit, Limits};
use crate::model::lists::Lists;
use crate::model::loss::Restored;
use crate::model::model_servers::Model;
use crate::model::programs::ProgramRule;
use crate::model::rules::{Author, Kind, List, entries, open_ports};
use crate::model::survey::Survey;
use crate::model::switches::Switch;
use crate::model::tool_servers::{ToolServer, split_tool_verb};

/// Everything that a run may do. A value from another process must not be trusted until
/// the host's policy accepts it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SealedManifest {
    pub workspace: PathBuf,
    /// The home directory that `~` was expanded to.
    pub home: PathBuf,
    pub verbs: Vec<String>,
    /// The environment variables to pass to the run. Each entry is a name, or a prefix followed by `*`.
    pub env_pass: Vec<String>,
    pub env_set: BTreeMap<String, String>,
    /// The users that the run may send messages to.
    pub messages_send: Vec<String>,
    /// The users that the run may receive messages from.
    pub messages_receive: Vec<String>,
    pub limits: Limits,
    /// Directories that get a fresh tmpfs.
    pub private: Vec<PathBuf>,
    /// Host paths inside the private directories that are mounted back in. None lies beneath another.
    pub kept: Vec<PathBuf>,
    pub http: Vec<HttpRule>,
    /// The URLs that `${repository}` has been expanded to.
    #[serde(default)]
    pub repositories: Vec<String>,
    pub model: Option<Model>,
    /// The `[engine]` table: separate rights for the run's own command. See [`Self::for_engine`].
    pub engine: Option<Box<Self>>,
    pub lists: Lists,
    /// The host's ceiling, kept here so that a denial never suggests a grant that the host would refuse.
    pub ceiling: Option<Ceiling>,
    /// Extra logging. It affects no decision, so it is not part of the hash.
    #[serde(default)]
    pub recording: Option<Recording>,
    /// Set if the run is let through, and logged, where this manifest would deny it. It is not part of the hash.
    #[serde(default)]
    pub observing: Option<Observing>,
    /// What sealing found out about the files. It is not part of the hash.
    #[serde(default)]
    pub survey: Survey,
    /// The rules of `[[programs]]`. A child has its parent's first.
    #[serde(default)]
    pub programs: Vec<ProgramRule>,
    /// The switches of `[[after]]`. A child has its parent's first, and shares their state with it.
    #[serde(default)]
    pub switches: Vec<Switch>,
    /// What the run's grants give back. It is not part of the hash.
    #[serde(default)]
    pub restored: Vec<Restored>,
    #[serde(default)]
    pub servers: BTreeMap<String, ToolServer>,
    /// The rights of each local server. See [`Self::for_server`].
    #[serde(default)]
    pub server_rights: BTreeMap<String, Self>,
}

/// Who has chosen that a run observes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Observing {
    User,
    /// The host's choice is made again at each start, so it does not last in a trigger's manifest.
    Host,
}

/// What is logged for a run in addition to the default events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Recording {
    /// The first read of each file.
    Reads,
    /// The reads, and also each call's full arguments, including any file contents in them.
    Arguments,
}

impl Recording {
    pub fn parse(name: &str) -> Option<Self> {
        [Self::Reads, Self::Arguments].into_iter().find(|known| known.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Reads => "reads",
            Self::Arguments => "arguments",
        }
    }
}

/// One pattern of a rule about files or Unix sockets.
#[derive(Clone, Debug)]
pub struct PathRule {
    pub kind: Kind,
    /// Where the rule was written, as `FILE:LINE` or `built-in`.
    pub origin: Arc<str>,
    /// The rule with its key, as in `fs.deny "**/.env"`.
    pub display: Arc<str>,
    /// The path before the first wildcard. It is empty for an abstract socket.
    pub prefix: PathBuf,
    /// The pattern has no wildcard, and so equals `prefix`.
    pub is_literal: bool,
    pub is_carve_out: bool,
    /// The rule comes from the floor or from agsh itself, and not from the manifest or a role.
    pub is_from_host: bool,
    /// Identifies the rule's list. A carve-out applies only to the rules with the same value.
    pub list: usize,
    pattern: Pattern,
}

impl PathRule {
    pub fn is_abstract(&self) -> bool {
        matches!(self.pattern, Pattern::Abstract(_))
    }

    pub fn has_any_depth(&self) -> bool {
        matches!(&self.pattern, Pattern::Path(parts) if parts.contains(&Part::AnyDepth))
    }

    /// Whether `path` matches, or lies beneath something that does.
    pub fn covers(&self, path: &Path) -> bool {
        self.pattern.covers(path)
    }

    /// Whether something beneath `dir` could match.
    pub fn reaches_beneath(&self, dir: &Path) -> bool {
        self.may_overlap(dir) && self.pattern.reaches_beneath(dir)
    }

    /// A quick test, which is true at least if one of `prefix` and the normalized `path` is at or beneath the other.
    pub fn may_overlap(&self, path: &Path) -> bool {
        let (own, other) = (self.prefix.as_os_str().as_encoded_bytes(), path.as_os_str().as_encoded_bytes());
        own.starts_with(other) || other.starts_with(own)
    }
}

impl SealedManifest {
    /// Returns the rules and limits in force, by their manifest key. Each list's carve-outs follow its rules.
    pub fn summary(&self) -> BTreeMap<String, Vec<String>> {
        self.summary_of(|_| true)
    }

    /// Like [`Self::summary`], but without the rules that nearly every run has, which are most of it: those of the role
    /// `base`, of the built-in floor, and for agsh's own files.
    pub fn short_summary(&self) -> BTreeMap<String, Vec<String>> {
        const COMMON: [&str; 3] = ["built-in", "policies/base.toml:", "policies/host.toml:"];
        self.summary_of(|list| !list.rules.iter().all(|rule| COMMON.iter().any(|file| rule.origin.starts_with(file))))
    }

    fn summary_of(&self, is_wanted: impl Fn(&List) -> bool) -> BTreeMap<String, Vec<String>> {
        let mut summary: BTreeMap<String, Vec<String>> = BTreeMap::new();
        let mut seen = BTreeSet::new();
        let http: Vec<_> =
            self.http.iter().filter(|rule| !rule.written.methods.is_empty()).map(HttpRule::describe).collect();
        if !http.is_empty() {
            summary.insert(Kind::Proxied.key().into(), http);
        }
        // Leave out symlink targets, since another list covers their symlinks. Leave out the guards too, since they are
        // the same for every run and far longer than any manifest.
        let is_written =
            |list: &&List| list.kind != Kind::Proxied && list.author != Author::Link && !list.author.is_guard();
        let written = self.lists.iter().filter(is_written).filter(|list| is_wanted(list));
        for list in written.filter(|list| list.kind.grants() || list.kind.restricts() || list.kind == Kind::Unguard) {
            for entry in entries(list).chain(list.carved().map(|pattern| format!("!{pattern}"))) {
                if seen.insert((list.kind, entry.clone())) {
                    summary.entry(list.kind.key().into()).or_default().push(entry);
                }
            }
        }
        for (key, users) in [("messages.send", &self.messages_send), ("messages.receive", &self.messages_receive)] {
            if !users.is_empty() {
                summary.insert(key.into(), users.clone());
            }
        }
        if let Some(model) = &self.model {
            summary.insert("model".into(), model.describe());
        }
        let programs: Vec<_> = self.programs.iter().map(|rule| rule.written().to_string()).collect();
        let switches = self.switches.iter().map(|switch| switch.written().to_string()).collect();
        let tools = self.tool_verbs().collect();
        for (key, entries) in [("programs", programs), ("after", switches), ("servers", tools)] {
            if !entries.is_empty() {
                summary.insert(key.into(), entries);
            }
        }
        for limit in Limit::ALL {
            if let Some(value) = self.limits.get(limit) {
                summary.insert(limit.key().into(), vec![limit.show(value)]);
            }
        }
        summary
    }

    /// Returns each entry of each list, prefixed with its key. Leaves out symlink targets, which follow from the other
    /// entries, and the guards, which every run has.
    pub fn entries(&self) -> Vec<String> {
        let lines =
            self.lists.iter().filter(|list| list.author != Author::Link && !list.author.is_guard()).flat_map(|list| {
                let floor = if list.author == Author::Host { "floor." } else { "" };
                let all = entries(list).chain(list.carved().map(|pattern| format!("!{pattern}")));
                all.map(move |entry| format!("{floor}{} {entry}", list.kind.key()))
            });
        lines.collect()
    }

    /// Returns the path of the `agsh` binary that the run may execute.
    pub fn program(&self) -> Option<PathBuf> {
        self.lists
            .iter()
            .find(|list| (list.kind, list.author) == (Kind::Exec, Author::BuiltIn))?
            .patterns()
            .next()?
            .as_literal()
    }

    /// Returns the literal prefix of each pattern in the manifest's own `exec.allow`.
    pub fn exec_prefixes(&self) -> impl Iterator<Item = PathBuf> {
        let lists = self.lists.iter().filter(|list| (list.kind, list.author) == (Kind::Exec, Author::Manifest));
        lists.flat_map(List::patterns).filter_map(|pattern| Some(pattern.split()?.0))
    }

    /// Whether the run may write anywhere that vetted files could be.
    pub fn has_vetted(&self) -> bool {
        let mut writable = self.lists.iter().filter(|list| list.kind == Kind::Write).flat_map(List::patterns);
        writable.any(|pattern| !pattern.starts_with(Path::new("/dev")) || pattern.starts_with(Path::new("/dev/shm")))
    }

    /// Returns the literal prefix of each pattern in `unguard`.
    pub fn unguarded_prefixes(&self) -> impl Iterator<Item = PathBuf> {
        self.unguarded().filter_map(|pattern| Some(pattern.split()?.0))
    }

    pub fn unguarded(&self) -> impl Iterator<Item = &Pattern> {
        self.lists.iter().filter(|list| list.kind == Kind::Unguard).flat_map(List::patterns)
    }

    /// Returns every pattern that grants or restricts, including the carve-outs.
    pub fn path_rules(&self) -> impl Iterator<Item = PathRule> {
        let lists = self.lists.iter().filter(|list| list.kind.grants() || list.kind.restricts());
        lists.enumerate().flat_map(|(index, list)| {
            let rules = list.rules.iter().map(|rule| (rule, false));
            rules.chain(list.carve_outs.iter().map(|rule| (rule, true))).flat_map(move |(rule, is_carve_out)| {
                let (origin, display): (Arc<str>, Arc<str>) =
                    (Arc::from(rule.origin.as_str()), Arc::from(rule.display(list.kind)));
                rule.patterns.iter().map(move |pattern| {
                    let (prefix, is_literal) =
                        pattern.split().map(|(it, rest)| (it, rest.is_empty())).unwrap_or_default();
                    PathRule {
                        kind: list.kind,
                        origin: Arc::clone(&origin),
                        display: Arc::clone(&display),
                        prefix,
                        is_literal,
                        is_carve_out,
                        is_from_host: list.author != Author::Manifest,
                        list: index,
                        pattern: pattern.clone(),
                    }
                })
            })
        })
    }

    /// Returns the origin, text and kernel form of every address rule, denies first.
    pub fn net_rules(&self) -> impl Iterator<Item = (String, String, NetRule)> {
        let denies = self.lists.iter().filter(|list| list.kind.restricts() && !list.is_whole_network());
        denies.chain(self.lists.iter().filter(|list| list.kind.grants())).flat_map(|list| {
            list.rules.iter().flat_map(move |rule| {
                let describe = move |net| (rule.origin.clone(), rule.display(list.kind), net);
                rule.blocks.iter().map(move |block| describe(block.to_rule(list.kind.restricts())))
            })
        })
    }

    /// Returns the private directory that contains `path`, unless `path` is in a kept path and so belongs to the host.
    pub fn private_dir_of(&self, path: &Path) -> Option<&Path> {
        let dir = self.private.iter().find(|dir| path.starts_with(dir))?;
        (!self.kept.iter().any(|kept| path.starts_with(kept))).then_some(dir)
    }

    /// Returns the ports at which the run may connect directly to `name`.
    pub fn ports_of(&self, name: &HostName) -> Ports {
        open_ports(&self.lists, name)
    }

    /// Returns each port range that is granted for a host name, as (protocol, first port, last port), with the origin
    /// and text of its rule.
    pub fn granted_names(&self) -> impl Iterator<Item = (String, String, (u32, u16, u16))> {
        self.lists.iter().filter(|list| list.kind.grants()).flat_map(|list| &list.rules).flat_map(|rule| {
            let spans: Vec<_> = rule.names.iter().flat_map(|name| name.ports().iter().collect::<Vec<_>>()).collect();
            spans.into_iter().map(|span| (rule.origin.clone(), rule.display(Kind::Connect), span))
        })
    }

    /// Whether an HTTP rule has a secret. A registry's token does not count, since it only fetches packages.
    pub fn acts_with_a_secret(&self) -> bool {
        self.http.iter().any(|rule| rule.secret().is_some() && rule.written.purpose != Some(Purpose::Registry))
    }

    /// Returns a bit for each switch that `matches`.
    pub fn switches_that(&self, matches: impl Fn(&Switch) -> bool) -> u8 {
        self.switches.iter().rev().fold(0, |bits, switch| bits << 1 | u8::from(matches(switch)))
    }

    /// Returns the verbs that the servers give, with `NAME__*` for all of one server's.
    pub fn tool_verbs(&self) -> impl Iterator<Item = String> {
        self.servers.iter().flat_map(|(name, server)| server.verbs(name))
    }

    /// Whether the manifest names `verb`, which may be a server's tool.
    pub fn has_verb(&self, verb: &str) -> bool {
        match split_tool_verb(verb) {
            Some((server, tool)) => self.servers.get(server).is_some_and(|server| server.has_tool(tool)),
            None => self.verbs.iter().any(|held| held == verb),
        }
    }

    /// Returns the HTTP rules under which the broker sends requests for the run, including those of its model and its
    /// remote servers.
    pub fn requests(&self) -> impl Iterator<Item = &HttpRule> {
        let of_model = self.model.iter().flat_map(Model::servers).map(|server| &server.rule);
        self.http.iter().chain(of_model).chain(self.servers.values().filter_map(ToolServer::rule))
    }

    /// Returns [`Self::requests`], followed by those of the run's engine and its local servers.
    pub fn requests_of_all_sandboxes(&self) -> impl Iterator<Item = &HttpRule> {
        self.rights_of_all_sandboxes().flat_map(Self::requests)
    }

    /// Like [`Self::sandboxes`], but the others lack what holds for the whole run.
    pub fn rights_of_all_sandboxes(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.engine.as_deref()).chain(self.server_rights.values())
    }

    /// Returns the names of the secrets that the HTTP rules use.
    pub fn secrets(&self) -> BTreeSet<&str> {
        self.http.iter().filter(|rule| !rule.written.methods.is_empty()).filter_map(HttpRule::secret).collect()
    }

    /// Returns the ports of agsh's own TCP listeners, for the Landlock tier, which can filter only by port.
    pub fn closed_ports(&self) -> impl Iterator<Item = u16> {
        let lists = self.lists.iter().filter(|list| list.author == Author::InUse);
        lists.flat_map(List::blocks).map(|block| block.to_rule(true).first_port)
    }

    #[must_use]
    pub fn without_engine(&self) -> Self {
        Self { engine: None, ..self.clone() }
    }

    /// Returns the manifest for the sandbox of the run's own command, if `[engine]` gives it separate rights. It has no
    /// verbs, because calls from that sandbox count as this run's.
    pub fn for_engine(&self) -> Option<Self> {
        Some(Self { model: self.model.clone(), ..self.beside(self.engine.as_deref()?) })
    }

    /// Returns the manifest for the sandbox of a local server.
    pub fn for_server(&self, name: &str) -> Option<Self> {
        Some(self.beside(self.server_rights.get(name)?))
    }

    /// Returns the manifests of the run's own sandbox, of its engine's and of its local servers'.
    pub fn sandboxes(&self) -> Vec<Self> {
        let servers = self.server_rights.values().map(|rights| self.beside(rights));
        [self.clone()].into_iter().chain(self.for_engine()).chain(servers).collect()
    }

    /// Completes the `rights` of a further sandbox with what holds for the whole run.
    fn beside(&self, rights: &Self) -> Self {
        Self {
            limits: self.limits.clone(),
            recording: self.recording,
            observing: self.observing,
            programs: self.programs.clone(),
            switches: self.switches.clone(),
            verbs: Vec::new(),
            engine: None,
            ..rights.clone()
        }
    }
}
