//! Temporary grants: the rights that a live run requests, and how they widen its manifest.

use agsh_patterns::address;
use agsh_patterns::names::{HostName, NameRule};
use agsh_patterns::pattern::{Pattern, Subject};
use serde::{Deserialize, Serialize};

use crate::model::http::HttpRule;
use crate::model::loss::Restored;
use crate::model::rules::{Author, Kind, List, Rule};
use crate::model::sealed::SealedManifest;
use crate::model::tool_servers::split_tool_verb;
use crate::model::verbs;

/// Rights to add to a manifest. They contain no denies. Variables are expanded and symlinks are resolved.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestedRights {
    pub verbs: Vec<String>,
    pub http: Vec<HttpRule>,
    pub lists: Vec<List>,
    /// Whether these rights can override a deny. True for an explicit request. False for rules that were taken out of a
    /// child's manifest, where a deny beats them.
    pub(crate) may_override: bool,
    /// A bit for each thrown switch that these rights are given back from.
    #[serde(default)]
    pub gives_back: u8,
    /// If this is not empty, only that command and what it starts get the rights.
    #[serde(default)]
    pub command: Vec<String>,
}

/// Rights that a run holds for a limited time. Times are on `CLOCK_BOOTTIME`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// The id of the request that led to this grant.
    pub id: String,
    #[serde(rename = "wish")]
    pub requested: RequestedRights,
    pub since_nanos: u64,
    pub until_nanos: u64,
    /// The grant lasts only as long as the run's parent holds the same rights.
    pub from_parent: bool,
    /// The grant was revoked before it expired.
    pub revoked: bool,
    /// For a grant to one command, the number with which the worker marks that command. The enforcer assigns it.
    #[serde(default)]
    pub serial: u32,
}

impl Grant {
    pub fn holds_at(&self, nanos: u64) -> bool {
        (self.since_nanos..self.until_nanos).contains(&nanos)
    }

    /// Whether the grant holds for a process that is marked with `serial`, which is zero outside approved commands.
    pub fn reaches(&self, serial: u32) -> bool {
        self.requested.command.is_empty() || (serial != 0 && serial == self.serial)
    }
}

impl RequestedRights {
    /// Whether there is more to this than leave to start a command.
    pub fn has_rights(&self) -> bool {
        !self.verbs.is_empty() || !self.http.is_empty() || !self.lists.is_empty()
    }

    /// Whether the kernel's table must change. The broker enforces verbs and HTTP rules by itself.
    pub fn needs_kernel(&self) -> bool {
        !self.lists.is_empty()
    }
}

pub(crate) fn literal_name(rule: &NameRule) -> Option<HostName> {
    HostName::parse(&rule.pattern.to_string()).ok()
}

impl SealedManifest {
    /// Returns this manifest with the rights of all `requests` added.
    #[must_use]
    pub fn widened<'a>(&self, requests: impl IntoIterator<Item = &'a RequestedRights>) -> Self {
        let mut sealed = self.clone();
        for requested in requests {
            sealed.widen(requested);
        }
        sealed
    }

    /// Adds the `requested` rights, and returns a citation of each deny that they override.
    pub(crate) fn widen(&mut self, requested: &RequestedRights) -> Vec<String> {
        self.verbs = verbs::names()
            .map(String::from)
            .filter(|verb| self.verbs.contains(verb) || requested.verbs.contains(verb))
            .collect();
        for (name, tool) in requested.verbs.iter().filter_map(|verb| split_tool_verb(verb)) {
            if let Some(tools) = self.servers.get_mut(name).and_then(|server| server.tools.as_mut()) {
                tools.push(tool.into());
            }
        }
        self.http.extend(requested.http.iter().cloned());
        if requested.gives_back != 0 {
            let RequestedRights { verbs, http, lists, gives_back: switches, .. } = requested.clone();
            self.restored.push(Restored { switches, verbs, http, lists });
        }
        let mut lifted = Vec::new();
        if requested.may_override {
            for list in &requested.lists {
                for rule in &list.rules {
                    for pattern in &rule.patterns {
                        let single = Rule { patterns: vec![pattern.clone()], ..rule.clone() };
                        self.lift_path(list.kind, &single, &mut lifted);
                    }
                    self.lift_addresses(rule, &mut lifted);
                }
            }
        }
        self.lists.extend(requested.lists.iter().cloned());
        lifted
    }

    /// Carves the path of `wanted` out of the manifest's denies and the guards, and cites them in `lifted`.
    ///
    /// A deny is lifted only for a grant that names a path inside it without wildcards, and only for that grant's
    /// rights. So approving a directory never opens the `.env` within it.
    fn lift_path(&mut self, kind: Kind, wanted: &Rule, lifted: &mut Vec<String>) {
        let Some(path) = wanted.patterns.first().and_then(Pattern::as_literal) else { return };
        // A grant of a private directory does not cover the host's files in it, so it must not lift their denies.
        if self.private.contains(&path) {
            return;
        }
        let subject = Subject::path(&path);
        let mut added = Vec::new();
        let may_unguard = self.ceiling.as_ref().is_none_or(|ceiling| ceiling.allows_unguard(&subject));
        let gives_way = |list: &List| list.author == Author::Manifest || (list.author.is_guard() && may_unguard);
        for list in self.lists.iter_mut().filter(|list| gives_way(list) && !list.carves_out(&subject)) {
            let still_denied: &[Kind] = match (list.kind, kind) {
                (Kind::Deny, Kind::Read) => &[Kind::DenyWrite, Kind::ExecDeny, Kind::NetDeny],
                (Kind::Deny, Kind::Write) => &[Kind::ExecDeny, Kind::NetDeny],
                (Kind::Deny, Kind::Exec) => &[Kind::DenyWrite, Kind::NetDeny],
                (Kind::Deny, Kind::Unix) => &[Kind::DenyWrite, Kind::ExecDeny],
                (Kind::DenyWrite | Kind::RestoreOnly | Kind::NoRemove, Kind::Write)
                | (Kind::ExecDeny, Kind::Exec)
                | (Kind::NetDeny, Kind::Unix) => &[],
                _ => continue,
            };
            let mut rules = Vec::new();
            for rule in &mut list.rules {
                let patterns: Vec<_> =
                    rule.patterns.extract_if(.., |pattern| pattern.compare(&subject).covered).collect();
                if !patterns.is_empty() {
                    rules.push(Rule { patterns, ..rule.clone() });
                }
            }
            let Some(first) = rules.first() else { continue };
            let rest = Rule { patterns: wanted.patterns.clone(), ..first.clone() };
            added.extend(still_denied.iter().map(|&kind| List::new(kind, list.author, vec![rest.clone()])));
            lifted.extend(rules.iter().map(|rule| explain(rule, list.kind)));
            added.push(List {
                rules,
                carve_outs: [&list.carve_outs[..], std::slice::from_ref(wanted)].concat(),
                ..list.clone()
            });
        }
        self.lists.extend(added);
    }

    /// Like [`Self::lift_path`], for each address block or host name that lies wholly inside a deny of the manifest.
    fn lift_addresses(&mut self, wanted: &Rule, lifted: &mut Vec<String>) {
        for list in self.lists.iter_mut().filter(|list| (list.kind, list.author) == (Kind::NetDeny, Author::Manifest)) {
            for rule in &mut list.rules {
                let is_inside = |block: &&address::Block| {
                    address::subtract(vec![**block], &rule.blocks).is_some_and(|rest| rest.is_empty())
                };
                let holes: Vec<_> = wanted.blocks.iter().filter(is_inside).collect();
                let denies = |name: &&NameRule| {
                    literal_name(name).is_some_and(|literal| {
                        rule.names
                            .iter()
                            .any(|own| own.pattern.matches(&literal) && name.ports().without(&own.ports()).is_empty())
                    })
                };
                let names: Vec<_> = wanted.names.iter().filter(denies).cloned().collect();
                if holes.is_empty() && names.is_empty() {
                    continue;
                }
                if let Some(rest) = address::subtract(rule.blocks.clone(), holes) {
                    rule.blocks = rest;
                    list.carve_outs.push(Rule { names, blocks: Vec::new(), patterns: Vec::new(), ..wanted.clone() });
                    lifted.push(explain(rule, Kind::NetDeny));
                }
            }
        }
    }
}

fn explain(deny: &Rule, kind: Kind) -> String {
    format!("{}{}", deny.cite(kind), deny.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default())
}
