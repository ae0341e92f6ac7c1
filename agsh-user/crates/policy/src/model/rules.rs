//! Rules, once their variables are filled in.

use std::collections::BTreeSet;
use std::path::Path;

use agsh_common::net::flag::{CONNECT, LISTEN};
use serde::{Deserialize, Serialize};

use crate::model::address::Block;
use crate::model::names::{HostName, NameRule};
use crate::model::pattern::{Part, Pattern, Subject};
use crate::model::ports::Ports;

/// Patterns of one run, after braces. The shipped roles and the guards together have about 900.
pub(crate) const MAX_PATTERNS: usize = 4096;
/// A reason is repeated in every denial, so it must be short.
pub(crate) const MAX_REASON_BYTES: usize = 512;
/// The directories that a run can have a copy of. The enforcer mounts over them as root, so the list is fixed.
pub(crate) const PRIVATE_DIRS: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

/// The list that a rule is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    Read,
    /// Reading a directory itself, and nothing in it.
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
    /// Holds both addresses and Unix sockets.
    NetDeny,
    QuietRead,
    QuietWrite,
    QuietExec,
    QuietConnect,
    QuietListen,
    QuietUnix,
    /// The hosts of `[[net.http]]`, which the run may not reach but through the proxy. Nobody writes this list.
    Proxied,
    /// Paths that no guard applies to.
    Unguard,
    /// This and the rest are only for guards. git may put back what its history has there, and nothing else is written.
    RestoreOnly,
    NoLinks,
    /// Only git removes the name.
    NoRemove,
    /// A file can be made there, and then stays as it is.
    WriteOnce,
    /// A file that is there at the start is hidden, unless git's objects hold its content anyway.
    Secret,
    /// The same, but only its credentials are hidden.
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

    /// Its key in a manifest, such as `fs.read`.
    pub fn key(self) -> &'static str {
        Self::KEYS[self as usize].1
    }

    pub fn grants(self) -> bool {
        use Kind::{Connect, Exec, Libraries, Listen, Listing, Private, Read, Unix, Write};
        matches!(self, Read | Listing | Write | Private | Exec | Libraries | Connect | Listen | Unix)
    }

    /// Whether a rule is about just the paths that it matches, and not what lies beneath them.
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

    /// The actions that `text` is about, if it is an address.
    pub(crate) fn actions(self, text: &str) -> Option<u32> {
        match self {
            Self::Connect | Self::QuietConnect => Some(CONNECT),
            Self::Listen | Self::QuietListen => Some(LISTEN),
            Self::NetDeny if !text.starts_with(['/', '@', '~', '$', '.']) => Some(CONNECT | LISTEN),
            _ => None,
        }
    }
}

/// Who asked for a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Author {
    /// The manifest or one of its roles.
    Manifest,
    /// A `host.toml`.
    Host,
    /// agsh, for its own files.
    BuiltIn,
    /// agsh, for the files that the policy was read from, and for its listeners. Neither is part of its hash.
    InUse,
    /// agsh, for what a grant leads to: a program that root has linked, or a file that git needs. A ceiling or a parent
    /// may take these away.
    Link,
    /// A file of `policies/guards`.
    Guard,
    /// agsh, for the files that the guards led to at the start. They come and go, so they are not part of the hash.
    Found,
}

impl Author {
    /// Whether `unguard` lifts its rules.
    pub fn is_guard(self) -> bool {
        matches!(self, Self::Guard | Self::Found)
    }
}

/// One entry of a list. It has patterns, blocks or names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    /// `FILE:LINE`.
    pub origin: String,
    /// As it was written.
    pub text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub patterns: Vec<Pattern>,
    /// With the list's carve-outs already taken out.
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

    /// Such as `fs.deny "**/.env"`.
    pub fn display(&self, kind: Kind) -> String {
        format!("{} \"{}\"", kind.key(), self.text)
    }

    pub fn cite(&self, kind: Kind) -> String {
        format!("{}: {}", self.origin, self.display(kind))
    }
}

/// One list of one file, which is as far as a carve-out reaches.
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

    pub fn carved(&self) -> impl Iterator<Item = &Pattern> {
        self.carve_outs.iter().flat_map(|rule| &rule.patterns)
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.rules.iter().flat_map(|rule| &rule.blocks)
    }

    /// Its names, and then those that it carves out, each behind a `!`.
    pub fn names(&self) -> [Vec<String>; 2] {
        [(&self.rules, ""), (&self.carve_outs, "!")].map(|(rules, mark)| {
            rules.iter().flat_map(|rule| &rule.names).map(|name| format!("{mark}{name}")).collect()
        })
    }

    /// Whether a carve-out counts only above the guarded name: `node_modules/a/.opencode` is carved out, and
    /// `.opencode/node_modules` is not.
    pub(crate) fn is_carved_only_from_above(&self) -> bool {
        let is_anywhere =
            |pattern: &Pattern| matches!(pattern, Pattern::Path(parts) if parts.first() == Some(&Part::AnyDepth));
        self.author.is_guard() && !self.kind.is_exact() && self.carved().any(is_anywhere)
    }

    /// Whether a carve-out lifts `pattern`, which is one of its own, from `subject`.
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

    fn ports_of(&self, name: &HostName) -> Ports {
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

/// The ports of `name` that some of `lists` grant, and none denies.
pub(crate) fn open_ports(lists: &[List], name: &HostName) -> Ports {
    let of = |wanted: fn(Kind) -> bool| {
        lists.iter().filter(|list| wanted(list.kind)).map(|list| list.ports_of(name)).collect::<Ports>()
    };
    of(Kind::grants).without(&of(Kind::restricts))
}

/// Sealing keeps the floor's patterns in their order, so one pass mostly finds them all.
fn has_patterns(held: &List, wanted: &List) -> bool {
    let mut rest = held.patterns();
    wanted.patterns().all(|pattern| rest.any(|other| other == pattern))
        || wanted.patterns().collect::<BTreeSet<_>>().is_subset(&held.patterns().collect())
}

/// Whether `held` denies at least what `wanted` does.
pub fn includes(held: &List, wanted: &List) -> bool {
    (held.kind, held.author) == (wanted.kind, wanted.author)
        && held.carved().all(|pattern| wanted.carved().any(|allowed| allowed == pattern))
        && held.names()[1].iter().all(|name| wanted.names()[1].contains(name))
        && wanted.names()[0].iter().collect::<BTreeSet<_>>().is_subset(&held.names()[0].iter().collect())
        && wanted.blocks().all(|block| held.blocks().any(|other| other == block))
        && has_patterns(held, wanted)
}
