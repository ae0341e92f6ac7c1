//! Rules and lists of rules, after their variables are expanded.

use std::collections::BTreeSet;
use std::path::Path;

use agsh_common::net::flag::{CONNECT, LISTEN};
use agsh_patterns::address::Block;
use agsh_patterns::names::{HostName, NameRule};
use agsh_patterns::pattern::{Part, Pattern, Subject};
use agsh_patterns::ports::Ports;
use serde::{Deserialize, Serialize};

/// The most patterns for one run, after brace expansion. The shipped roles and the guards together have about 900.
pub(crate) const MAX_PATTERNS: usize = 4096;
/// The longest reason for a rule. It is repeated in every denial, so it must be short.
pub(crate) const MAX_REASON_BYTES: usize = 512;
/// The directories that can be private to a run. The list is fixed, because the enforcer mounts over them as root.
pub(crate) const PRIVATE_DIRS: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

/// The kind of a list, which says what its rules grant or deny. The order must match [`Self::KEYS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    Read,
    /// Grants reading a directory itself, but nothing in it.
    Listing,
    Write,
    DenyWrite,
    Deny,
    Private,
    Vetted,
    Exec,
    Libraries,
    ExecDeny,
    Connect,
    Listen,
    Unix,
    /// Denies both addresses and Unix sockets.
    NetDeny,
    QuietRead,
    QuietWrite,
    QuietExec,
    QuietConnect,
    QuietListen,
    QuietUnix,
    /// The hosts of `[[net.http]]`, which the run may reach only through the proxy. Sealing generates this list.
    Proxied,
    /// Paths that no guard applies to.
    Unguard,
    /// Nothing may be written there, except that git may restore content from its history. Only guards may use this
    /// kind and those after it.
    RestoreOnly,
    /// No symlink may be created there.
    NoLinks,
    /// Only git may remove the name.
    NoRemove,
    /// A file can be created there, but never changed afterwards.
    WriteOnce,
    /// A file that exists when the run starts is hidden, unless git's objects hold its content anyway.
    Secret,
    /// Like [`Self::Secret`], but only the credentials in the file are hidden.
    Redact,
}

impl Kind {
    pub const KEYS: [(Self, &str); 28] = [
        (Self::Read, "fs.read"),
        (Self::Listing, "fs.list"),
        (Self::Write, "fs.write"),
        (Self::DenyWrite, "fs.deny_write"),
        (Self::Deny, "fs.deny"),
        (Self::Private, "fs.private"),
        (Self::Vetted, "fs.vetted"),
        (Self::Exec, "exec.allow"),
        (Self::Libraries, "exec.libraries"),
        (Self::ExecDeny, "exec.deny"),
        (Self::Connect, "net.connect"),
        (Self::Listen, "net.listen"),
        (Self::Unix, "net.unix"),
        (Self::NetDeny, "net.deny"),
        (Self::QuietRead, "quiet.read"),
        (Self::QuietWrite, "quiet.write"),
        (Self::QuietExec, "quiet.exec"),
        (Self::QuietConnect, "quiet.connect"),
        (Self::QuietListen, "quiet.listen"),
        (Self::QuietUnix, "quiet.unix"),
        (Self::Proxied, "net.http"),
        (Self::Unguard, "unguard"),
        (Self::RestoreOnly, "fs.restore_only"),
        (Self::NoLinks, "fs.no_links"),
        (Self::NoRemove, "fs.no_remove"),
        (Self::WriteOnce, "fs.write_once"),
        (Self::Secret, "fs.secret"),
        (Self::Redact, "fs.redact"),
    ];

    /// Returns the kind's key in a manifest, such as `fs.read`.
    pub fn key(self) -> &'static str {
        Self::KEYS[self as usize].1
    }

    pub fn grants(self) -> bool {
        use Kind::{Connect, Exec, Libraries, Listen, Listing, Private, Read, Unix, Write};
        matches!(self, Read | Listing | Write | Private | Exec | Libraries | Connect | Listen | Unix)
    }

    /// Whether a rule of this kind applies only to the paths that it matches, and not to what lies beneath them.
    pub fn is_exact(self) -> bool {
        matches!(self, Self::Listing | Self::Vetted)
    }

    pub fn restricts(self) -> bool {
        self.restricts_only_changes() || matches!(self, Self::Deny | Self::ExecDeny | Self::NetDeny | Self::Proxied)
    }

    pub fn restricts_only_changes(self) -> bool {
        use Kind::{DenyWrite, NoLinks, NoRemove, RestoreOnly, Vetted, WriteOnce};
        matches!(self, DenyWrite | Vetted | RestoreOnly | NoLinks | NoRemove | WriteOnce)
    }

    pub(crate) fn is_only_for_guards(self) -> bool {
        self >= Self::RestoreOnly
    }

    /// If the entry `text` of such a list is an address rule, returns its actions: connect, listen or both.
    pub(crate) fn actions(self, text: &str) -> Option<u32> {
        match self {
            Self::Connect | Self::QuietConnect => Some(CONNECT),
            Self::Listen | Self::QuietListen => Some(LISTEN),
            Self::NetDeny if !text.starts_with(['/', '@', '~', '$', '.']) => Some(CONNECT | LISTEN),
            _ => None,
        }
    }
}

/// Where a list comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Author {
    /// The manifest or one of its roles.
    Manifest,
    /// A `host.toml`.
    Host,
    /// Generated by agsh for its own files.
    BuiltIn,
    /// Generated by agsh to protect its listeners and the files that the policy was read from. Not part of the hash.
    InUse,
    /// Generated by agsh for what a grant depends on: the target of a root-owned symlink to a program, or a file that
    /// git needs. A ceiling or a parent may remove these grants.
    Link,
    /// A file of `policies/guards`.
    Guard,
    /// Generated by agsh for the files that the guards found when the run started. Those vary from run to run, so they
    /// are not part of the hash.
    Found,
    /// A rule of `[[programs]]`.
    Program,
    /// A switch of `[[after]]`.
    Switch,
}

impl Author {
    /// Whether lists from this source are guards, which `unguard` can lift.
    pub fn is_guard(self) -> bool {
        matches!(self, Self::Guard | Self::Found)
    }

    /// Whether lists from this source hold only for some processes, or only from some time on.
    pub fn is_layer(self) -> bool {
        matches!(self, Self::Program | Self::Switch)
    }
}

/// One entry of a list. It has patterns, blocks or names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    /// Where the rule was written, as `FILE:LINE`.
    pub origin: String,
    /// The rule's text as written.
    pub text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub patterns: Vec<Pattern>,
    /// The rule's addresses, with the list's carve-outs already subtracted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blocks: Vec<Block>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<NameRule>,
}

impl Rule {
    pub fn built_in(path: &Path, reason: &str) -> Self {
        let pattern = Pattern::literal(path);
        Self {
            origin: "built-in".into(),
            text: pattern.to_string(),
            reason: Some(reason.into()),
            patterns: vec![pattern],
            ..Self::default()
        }
    }

    /// Prints the rule with its key, as in `fs.deny "**/.env"`.
    pub fn display(&self, kind: Kind) -> String {
        format!("{} \"{}\"", kind.key(), self.text)
    }

    pub fn cite(&self, kind: Kind) -> String {
        format!("{}: {}", self.origin, self.display(kind))
    }
}

/// One list of rules from one file. A carve-out (an entry that starts with `!`) applies only within its own list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct List {
    pub kind: Kind,
    pub author: Author,
    pub rules: Vec<Rule>,
    pub carve_outs: Vec<Rule>,
}

impl List {
    pub fn new(kind: Kind, author: Author, rules: Vec<Rule>) -> Self {
        Self { kind, author, rules, carve_outs: Vec::new() }
    }

    pub fn patterns(&self) -> impl Iterator<Item = &Pattern> {
        self.rules.iter().flat_map(|rule| &rule.patterns)
    }

    /// Cites one of the list's rules.
    pub(crate) fn cite(&self, rule: &Rule) -> String {
        let table = match self.author {
            Author::Program => "programs",
            Author::Switch => "after",
            _ => return rule.cite(self.kind),
        };
        let key = if ["net", "secrets", "write"].contains(&rule.text.as_str()) { "drop" } else { self.kind.key() };
        format!("{}: {table}.{key} \"{}\"", rule.origin, rule.text)
    }

    pub fn carved(&self) -> impl Iterator<Item = &Pattern> {
        self.carve_outs.iter().flat_map(|rule| &rule.patterns)
    }

    /// Whether the list stands for `drop = ["net"]`. Unlike a deny, that leaves the run's own listeners reachable, and
    /// the addresses of the names that it excepts.
    pub fn is_whole_network(&self) -> bool {
        self.kind == Kind::Proxied && self.author.is_layer()
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.rules.iter().flat_map(|rule| &rule.blocks)
    }

    /// Returns the list's host name rules and its host name carve-outs as text. Each carve-out starts with `!`.
    pub fn names(&self) -> [Vec<String>; 2] {
        let texts = |rules: &[Rule], mark: &str| {
            rules.iter().flat_map(|rule| &rule.names).map(|name| format!("{mark}{name}")).collect()
        };
        [texts(&self.rules, ""), texts(&self.carve_outs, "!")]
    }

    /// Whether a carve-out counts only above the guarded name: `node_modules/a/.opencode` is carved out, and
    /// `.opencode/node_modules` is not.
    pub(crate) fn is_carved_only_from_above(&self) -> bool {
        let is_anywhere =
            |pattern: &Pattern| matches!(pattern, Pattern::Path(parts) if parts.first() == Some(&Part::AnyDepth));
        self.author.is_guard() && !self.kind.is_exact() && self.carved().any(is_anywhere)
    }

    /// Whether a carve-out exempts `subject` from `pattern`, which must be one of this list's patterns.
    pub(crate) fn lifts(&self, pattern: &Pattern, subject: &Subject) -> bool {
        if let Subject::Path(names) = subject
            && self.is_carved_only_from_above()
            && let Some(name) =
                (1..names.len()).map(|end| Subject::Path(names[..end].into())).find(|it| pattern.compare(it).exact)
        {
            return self.carves_out(&name);
        }
        self.carves_out(subject)
    }

    pub fn carves_out(&self, subject: &Subject) -> bool {
        self.carved().any(|pattern| pattern.compare(subject).covered)
    }

    pub(crate) fn ports_of(&self, name: &HostName) -> Ports {
        ports_in(&self.rules, name).without(&ports_in(&self.carve_outs, name))
    }
}

pub(crate) fn ports_in<'a>(rules: impl IntoIterator<Item = &'a Rule>, name: &HostName) -> Ports {
    rules
        .into_iter()
        .flat_map(|rule| &rule.names)
        .filter(|own| own.pattern.matches(name))
        .map(NameRule::ports)
        .collect()
}

/// Returns the ports of `name` that at least one of `lists` grants and none denies.
pub(crate) fn open_ports(lists: &[List], name: &HostName) -> Ports {
    let of = |wanted: fn(Kind) -> bool| {
        lists.iter().filter(|list| wanted(list.kind)).map(|list| list.ports_of(name)).collect::<Ports>()
    };
    of(Kind::grants).without(&of(Kind::restricts))
}

/// Whether `held` has every pattern of `wanted`. Sealing keeps the floor's patterns in order, so one linear pass
/// usually suffices.
fn has_patterns(held: &List, wanted: &List) -> bool {
    let mut rest = held.patterns();
    wanted.patterns().all(|pattern| rest.any(|other| other == pattern))
        || wanted.patterns().collect::<BTreeSet<_>>().is_subset(&held.patterns().collect())
}

/// Whether `held` denies at least what `wanted` does.
pub fn denies_at_least(held: &List, wanted: &List) -> bool {
    (held.kind, held.author) == (wanted.kind, wanted.author)
        && held.carved().all(|pattern| wanted.carved().any(|allowed| allowed == pattern))
        && held.names()[1].iter().all(|name| wanted.names()[1].contains(name))
        && wanted.names()[0].iter().collect::<BTreeSet<_>>().is_subset(&held.names()[0].iter().collect())
        && wanted.blocks().all(|block| held.blocks().any(|other| other == block))
        && has_patterns(held, wanted)
}

/// Prints the patterns, addresses and names of a list, with the carve-outs among its names.
pub(crate) fn entries(list: &List) -> impl Iterator<Item = String> {
    list.patterns().map(ToString::to_string).chain(list.blocks().map(ToString::to_string)).chain(list.names().concat())
}
