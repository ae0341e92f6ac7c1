//! A manifest with its roles, the floor and every path resolved.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use agsh_common::net::NetRule;
use serde::{Deserialize, Serialize};

use crate::model::ceiling::Ceiling;
use crate::model::http::HttpRule;
use crate::model::limits::{Limit, Limits};
use crate::model::lists::Lists;
use crate::model::model_servers::Model;
use crate::model::names::HostName;
use crate::model::pattern::{Part, Pattern, Subject};
use crate::model::ports::Ports;
use crate::model::rules::{Author, Kind, List, open_ports};
use crate::model::survey::Survey;

/// All that a run may do. One that came from another process is trusted only after [`super::Host::admit`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SealedManifest {
    pub workspace: PathBuf,
    /// What `~` stood for.
    pub home: PathBuf,
    pub verbs: Vec<String>,
    /// Names, or a prefix and `*`.
    pub env_pass: Vec<String>,
    pub env_set: BTreeMap<String, String>,
    /// The users that it may send messages to, and those whose messages it takes.
    pub messages_send: Vec<String>,
    pub messages_receive: Vec<String>,
    pub limits: Limits,
    /// Directories that get a fresh tmpfs.
    pub private: Vec<PathBuf>,
    /// Files and directories beneath those that are mounted back in. None lies beneath another.
    pub kept: Vec<PathBuf>,
    pub http: Vec<HttpRule>,
    /// The addresses that `${repository}` has been filled in with.
    #[serde(default)]
    pub repositories: Vec<String>,
    pub model: Option<Model>,
    /// See [`Self::for_engine`].
    pub engine: Option<Box<Self>>,
    pub lists: Lists,
    /// Here so that a denial never suggests what the host would refuse.
    pub ceiling: Option<Ceiling>,
    /// It changes what is logged and no decision, so it is not part of the hash.
    #[serde(default)]
    pub recording: Option<Recording>,
    /// It describes the files at the start, and is not part of the hash either.
    #[serde(default)]
    pub survey: Survey,
}

/// What a run has logged beyond the usual.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Recording {
    /// The first read of each file.
    Reads,
    /// Also each call's arguments as they are, with the contents of files in them.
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
    /// `FILE:LINE`, or `built-in`.
    pub origin: String,
    /// Such as `fs.deny "**/.env"`.
    pub display: String,
    /// The path before the first wildcard. It is empty for an abstract socket.
    pub prefix: PathBuf,
    /// The pattern is `prefix` and no more.
    pub is_literal: bool,
    pub is_carve_out: bool,
    /// It is from the floor or from agsh itself, not from the manifest or a role.
    pub is_from_host: bool,
    /// The same for the rules of one list, which is as far as a carve-out reaches.
    pub list: usize,
    pattern: Pattern,
}

impl PathRule {
    pub fn is_abstract(&self) -> bool {
        matches!(self.pattern, Pattern::Abstract(_))
    }

    pub fn has_any_depth(&self) -> bool {
        self.pattern.split().is_some_and(|(_, rest)| rest.contains(&Part::AnyDepth))
    }

    /// Whether `path` matches, or lies beneath something that does.
    pub fn covers(&self, path: &Path) -> bool {
        self.pattern.compare(&Subject::path(path)).covered
    }

    /// Whether something beneath `dir` could match.
    pub fn reaches_beneath(&self, dir: &Path) -> bool {
        let Pattern::Path(parts) = &self.pattern else { return false };
        let subject = Subject::path(dir);
        // `**` can take the last names of `dir` and then go on.
        let start = |(index, part)| Pattern::Path(parts[..index + usize::from(part == &Part::AnyDepth)].to_vec());
        (self.prefix.starts_with(dir) || dir.starts_with(&self.prefix))
            && parts.iter().enumerate().map(start).any(|start| start.compare(&subject).exact)
    }
}

impl SealedManifest {
    /// The patterns and limits in force, by their key in a manifest. A carve-out follows its list.
    pub fn summary(&self) -> BTreeMap<String, Vec<String>> {
        let mut summary: BTreeMap<String, Vec<String>> = BTreeMap::new();
        let mut seen = BTreeSet::new();
        let http: Vec<_> =
            self.http.iter().filter(|rule| !rule.written.methods.is_empty()).map(HttpRule::describe).collect();
        summary.extend((!http.is_empty()).then(|| (Kind::Proxied.key().into(), http)));
        // A linked program is started by its link, which another list covers. The guards are the same for every run,
        // and far longer than any manifest.
        let is_written =
            |list: &&List| list.kind != Kind::Proxied && list.author != Author::Link && !list.author.is_guard();
        let written = self.lists.iter().filter(is_written);
        for list in written.filter(|list| list.kind.grants() || list.kind.restricts() || list.kind == Kind::Unguard) {
            for entry in entries(list).chain(list.carved().map(|pattern| format!("!{pattern}"))) {
                if seen.insert((list.kind, entry.clone())) {
                    summary.entry(list.kind.key().into()).or_default().push(entry);
                }
            }
        }
        for (key, users) in [("messages.send", &self.messages_send), ("messages.receive", &self.messages_receive)] {
            summary.extend((!users.is_empty()).then(|| (key.into(), users.clone())));
        }
        summary.extend(self.model.as_ref().map(|model| ("model".into(), model.describe())));
        for limit in Limit::ALL {
            summary.extend(self.limits.get(limit).map(|value| (limit.key().into(), vec![limit.show(value)])));
        }
        summary
    }

    /// Every entry of every list, after its key. Linked programs only follow from the others, and every run has the guards.
    pub fn entries(&self) -> Vec<String> {
        let lines =
            self.lists.iter().filter(|list| list.author != Author::Link && !list.author.is_guard()).flat_map(|list| {
                let floor = if list.author == Author::Host { "floor." } else { "" };
                let all = entries(list).chain(list.carved().map(|pattern| format!("!{pattern}")));
                all.map(move |entry| format!("{floor}{} {entry}", list.kind.key()))
            });
        lines.collect()
    }

    /// The agsh that the run may start.
    pub fn program(&self) -> Option<PathBuf> {
        self.lists
            .iter()
            .find(|list| (list.kind, list.author) == (Kind::Exec, Author::BuiltIn))?
            .patterns()
            .next()?
            .as_literal()
    }

    /// The path before the first wildcard of each program that the manifest allows.
    pub fn programs(&self) -> impl Iterator<Item = PathBuf> {
        let lists = self.lists.iter().filter(|list| (list.kind, list.author) == (Kind::Exec, Author::Manifest));
        lists.flat_map(List::patterns).filter_map(|pattern| Some(pattern.split()?.0))
    }

    /// Whether the run may write anywhere that vetted files could be.
    pub fn has_vetted(&self) -> bool {
        let mut writable = self.lists.iter().filter(|list| list.kind == Kind::Write).flat_map(List::patterns);
        writable.any(|pattern| !pattern.starts_with(Path::new("/dev")) || pattern.starts_with(Path::new("/dev/shm")))
    }

    /// The path before the first wildcard of each entry of `unguard`.
    pub fn unguarded_prefixes(&self) -> impl Iterator<Item = PathBuf> {
        self.unguarded().filter_map(|pattern| Some(pattern.split()?.0))
    }

    pub fn unguarded(&self) -> impl Iterator<Item = &Pattern> {
        self.lists.iter().filter(|list| list.kind == Kind::Unguard).flat_map(List::patterns)
    }

    /// Every pattern that grants or restricts.
    pub fn path_rules(&self) -> impl Iterator<Item = PathRule> {
        let lists = self.lists.iter().filter(|list| list.kind.grants() || list.kind.restricts());
        lists.enumerate().flat_map(|(index, list)| {
            let rules = list.rules.iter().map(|rule| (rule, false));
            rules.chain(list.carve_outs.iter().map(|rule| (rule, true))).flat_map(move |(rule, is_carve_out)| {
                rule.patterns.iter().map(move |pattern| PathRule {
                    kind: list.kind,
                    origin: rule.origin.clone(),
                    display: rule.display(list.kind),
                    prefix: pattern.split().map(|(prefix, _)| prefix).unwrap_or_default(),
                    is_literal: pattern.as_literal().is_some(),
                    is_carve_out,
                    is_from_host: list.author != Author::Manifest,
                    list: index,
                    pattern: pattern.clone(),
                })
            })
        })
    }

    /// The origin, text and kernel form of every address rule, denies first.
    pub fn net_rules(&self) -> impl Iterator<Item = (String, String, NetRule)> {
        let denies = self.lists.iter().filter(|list| list.kind.restricts());
        denies.chain(self.lists.iter().filter(|list| list.kind.grants())).flat_map(|list| {
            list.rules.iter().flat_map(move |rule| {
                let describe = move |net| (rule.origin.clone(), rule.display(list.kind), net);
                rule.blocks.iter().map(move |block| describe(block.to_rule(list.kind.restricts())))
            })
        })
    }

    /// The private directory that `path` is in, unless it is in a kept path, and so the host's.
    pub fn private_dir_of(&self, path: &Path) -> Option<&Path> {
        let dir = self.private.iter().find(|dir| path.starts_with(dir))?;
        (!self.kept.iter().any(|kept| path.starts_with(kept))).then_some(dir)
    }

    /// The ports at which the run itself may reach `name`.
    pub fn ports_of(&self, name: &HostName) -> Ports {
        open_ports(&self.lists, name)
    }

    /// The origin and text of each rule that grants a name, with each protocol, first port and last port.
    pub fn granted_names(&self) -> impl Iterator<Item = (String, String, (u32, u16, u16))> {
        self.lists.iter().filter(|list| list.kind.grants()).flat_map(|list| &list.rules).flat_map(|rule| {
            let spans: Vec<_> = rule.names.iter().flat_map(|name| name.ports().iter().collect::<Vec<_>>()).collect();
            spans.into_iter().map(|span| (rule.origin.clone(), rule.display(Kind::Connect), span))
        })
    }

    /// The rules under which the broker sends requests for it: its own, and its model's.
    pub(crate) fn requests(&self) -> impl Iterator<Item = &HttpRule> {
        self.http.iter().chain(self.model.iter().flat_map(Model::servers).map(|server| &server.rule))
    }

    /// The secrets that its rules name.
    pub fn secrets(&self) -> BTreeSet<&str> {
        self.http.iter().filter(|rule| !rule.written.methods.is_empty()).filter_map(HttpRule::secret).collect()
    }

    /// The ports of those listeners, for a tier that knows no addresses.
    pub fn closed_ports(&self) -> impl Iterator<Item = u16> {
        let lists = self.lists.iter().filter(|list| list.author == Author::InUse);
        lists.flat_map(List::blocks).map(|block| block.to_rule(true).first_port)
    }

    #[must_use]
    pub fn without_engine(&self) -> Self {
        Self { engine: None, ..self.clone() }
    }

    /// The manifest of the cage that its command runs in. The verbs that are called from there are this run's.
    pub fn for_engine(&self) -> Option<Self> {
        let engine = self.engine.as_deref()?.clone();
        let (limits, model, recording) = (self.limits.clone(), self.model.clone(), self.recording);
        Some(Self { limits, model, recording, verbs: Vec::new(), engine: None, ..engine })
    }
}

pub(crate) fn entries(list: &List) -> impl Iterator<Item = String> {
    list.patterns().map(ToString::to_string).chain(list.blocks().map(ToString::to_string)).chain(list.names().concat())
}
