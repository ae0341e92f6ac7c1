//! A manifest with its roles, the floor and every path resolved.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use agsh_base::text;
use agsh_common::net::NetRule;
use serde::{Deserialize, Serialize};

use crate::address::Block;
use crate::ceiling::Ceiling;
use crate::guards::groups;
use crate::guards::survey::Survey;
use crate::http::HttpRule;
use crate::limits::{Limit, Limits};
use crate::lists::Lists;
use crate::model::Model;
use crate::pattern::{Part, Pattern, Subject};
use crate::rules::{Author, Kind, List};

/// The version of the canonical form. Raise it with any change that alters a hash.
pub const CANONICAL_FORMAT: u32 = 1;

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
    /// What the manifest means, as JSON that does not depend on how or where it was written.
    pub fn canonical(&self) -> String {
        self.canonical_form().to_string()
    }

    pub fn canonical_form(&self) -> serde_json::Value {
        // Lists without carve-outs are merged, so that moving a rule to a role changes nothing.
        let mut groups: BTreeMap<(&str, bool, bool, BTreeSet<String>), BTreeSet<String>> = BTreeMap::new();
        let is_hashed =
            |list: &&List| list.author != Author::InUse && !list.author.is_guard() && !list.rules.is_empty();
        for list in self.lists.iter().filter(is_hashed) {
            let [names, carved_names] = list.names();
            let except = list.carved().map(ToString::to_string).chain(carved_names).collect();
            let key = (list.kind.key(), list.author == Author::Host, list.author == Author::Link, except);
            let entries =
                list.patterns().map(ToString::to_string).chain(list.blocks().map(Block::canonical)).chain(names);
            groups.entry(key).or_default().extend(entries);
        }
        let rules = groups.into_iter().map(|((list, floor, linked, except), rules)| {
            let mut group = serde_json::json!({ "except": except, "floor": floor, "list": list, "rules": rules });
            if linked {
                group["linked"] = true.into();
            }
            group
        });
        let texts = |paths: &[PathBuf]| paths.iter().map(text::from_os).collect::<Vec<_>>();
        let mut form = serde_json::json!({
            "env": { "pass": self.env_pass, "set": self.env_set },
            "format": CANONICAL_FORMAT,
            "home": text::from_os(&self.home),
            "http": self.http.iter().map(HttpRule::describe).collect::<BTreeSet<_>>(),
            "kept": texts(&self.kept),
            "limits": self.limits,
            "messages": { "receive": self.messages_receive, "send": self.messages_send },
            "private": texts(&self.private),
            "rules": rules.collect::<Vec<_>>(),
            "verbs": self.verbs,
            "workspace": text::from_os(&self.workspace),
        });
        // The guards are longer than any manifest, and the same for every run of one release.
        if self.lists.iter().any(|list| list.author == Author::Guard) {
            form["guards"] = groups::version().into();
        }
        if let Some(model) = &self.model {
            form["model"] = model.describe().into();
        }
        if let Some(engine) = self.for_engine() {
            form["engine"] = engine.canonical_form();
        }
        // Another crate could turn on the feature of serde_json that keeps the order of insertion.
        form.sort_all_objects();
        form
    }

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
}

fn entries(list: &List) -> impl Iterator<Item = String> {
    list.patterns().map(ToString::to_string).chain(list.blocks().map(ToString::to_string)).chain(list.names().concat())
}
