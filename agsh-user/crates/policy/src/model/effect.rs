//! What a matching rule does to a path's rights. The compiler and the judge both go by this.

use std::ops::{BitOr, BitOrAssign};
use std::path::PathBuf;

use agsh_common::rights::Rights;

use crate::model::pattern::{Part, Pattern};
use crate::model::rules::{Author, Kind, List};

/// Every way to change something.
pub(crate) const CHANGE: Rights = Rights::WRITE.with(Rights::WRITE_DIR).with(Rights::REMOVE);
const RUN: Rights = Rights::EXEC.with(Rights::MAP);

/// The sum of some rules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Effect {
    pub granted: Rights,
    pub denied: Rights,
    /// What the ceiling allows. It plays no part in [`Self::rights`].
    pub allowed_by_ceiling: Rights,
    pub conditions: Conditions,
}

/// Limits on how a path that is granted for writing may be changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Conditions(u8);

impl Conditions {
    /// The name leads to a protected path, so a link in its place would lead around the protection.
    pub(crate) const DIRECTORY_ONLY: Self = Self(1);
    pub const VETTED: Self = Self(1 << 1);
    pub(crate) const NO_LINKS: Self = Self(1 << 2);
    pub(crate) const NO_REMOVE: Self = Self(1 << 3);
    pub(crate) const WRITE_ONCE: Self = Self(1 << 4);

    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Effect {
    /// Of a name that leads to what a rule of this kind protects. git may restore a link there, as it may the file.
    pub(crate) fn for_ancestor_of(kind: Kind) -> Self {
        let vetted = if kind == Kind::RestoreOnly { Conditions::VETTED } else { Conditions::default() };
        Self { conditions: Conditions::DIRECTORY_ONLY.with(vetted), ..Self::default() }
    }

    pub fn is_on_the_way(self) -> bool {
        self.conditions.contains(Conditions::DIRECTORY_ONLY)
    }

    pub fn of(kind: Kind) -> Self {
        let none = Self::default();
        let grant = |rights| Self { granted: Rights::READ | rights, ..none };
        let deny = |denied| Self { denied, ..none };
        let limit = |conditions| Self { conditions, ..none };
        match kind {
            Kind::Read | Kind::Listing => grant(Rights::NONE),
            Kind::Write => grant(CHANGE),
            // A fresh tmpfs holds nothing of the host's, so no ceiling bounds its use.
            Kind::Private => Self { allowed_by_ceiling: Rights::READ | CHANGE, ..grant(CHANGE) },
            Kind::Exec => grant(RUN),
            Kind::Libraries => grant(Rights::MAP),
            Kind::Unix => Self { granted: Rights::UNIX, ..none },
            Kind::Deny => deny(Rights::ALL),
            Kind::DenyWrite => deny(CHANGE | Rights::VETTED),
            Kind::ExecDeny => deny(RUN),
            Kind::NetDeny => deny(Rights::UNIX),
            Kind::Vetted | Kind::RestoreOnly => limit(Conditions::VETTED),
            Kind::NoLinks => limit(Conditions::NO_LINKS),
            Kind::NoRemove => limit(Conditions::NO_REMOVE.with(Conditions::NO_LINKS)),
            Kind::WriteOnce => limit(Conditions::WRITE_ONCE.with(Conditions::NO_REMOVE).with(Conditions::NO_LINKS)),
            _ => none,
        }
    }

    /// What is granted and not denied.
    pub fn declared(self) -> Rights {
        self.granted.without(self.denied)
    }

    /// The conditions, as [`Rights`] encodes them.
    pub fn rights(self) -> Rights {
        let mut rights = self.declared();
        if !rights.contains(Rights::WRITE) {
            return rights;
        }
        let has = |condition| self.conditions.contains(condition);
        if has(Conditions::NO_REMOVE) {
            rights = rights.without(Rights::REMOVE);
        }
        if has(Conditions::WRITE_ONCE) {
            rights = rights.without(Rights::WRITE_DIR);
        }
        if has(Conditions::VETTED) {
            rights.without(Rights::WRITE) | Rights::VETTED
        } else if has(Conditions::DIRECTORY_ONLY) {
            rights.without(Rights::WRITE)
        } else if has(Conditions::NO_LINKS) {
            rights | Rights::VETTED
        } else {
            rights
        }
    }
}

impl BitOr for Effect {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self {
            granted: self.granted | other.granted,
            denied: self.denied | other.denied,
            allowed_by_ceiling: self.allowed_by_ceiling | other.allowed_by_ceiling,
            conditions: self.conditions.with(other.conditions),
        }
    }
}

impl BitOrAssign for Effect {
    fn bitor_assign(&mut self, other: Self) {
        *self = *self | other;
    }
}

/// Whether the names on the way to a rule of this kind are [`Effect::for_ancestor_of`] it.
pub(crate) fn protects_ancestors(kind: Kind) -> bool {
    matches!(kind, Kind::Deny | Kind::DenyWrite | Kind::Vetted | Kind::RestoreOnly | Kind::NoRemove)
}

/// Nothing can be made beneath these, so no rule for a name at any depth need be followed there.
pub(crate) const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/tty", "/dev/ptmx", "/dev/pts"];

/// On which side of a private directory's mount a pattern applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reach {
    Both,
    /// A grant of the private directory itself, which must not open up the kept paths.
    Private,
    /// The floor's or a guard's protection of a name wherever it is. Nothing in a private directory outlasts the run.
    Host,
}

impl Reach {
    pub(crate) fn of(pattern: &Pattern, list: &List, private_dirs: &[PathBuf]) -> Self {
        let Pattern::Path(parts) = pattern else { return Self::Both };
        let is_private = || pattern.as_literal().is_some_and(|path| private_dirs.contains(&path));
        let is_the_hosts = list.author.is_guard() || (list.kind, list.author) == (Kind::DenyWrite, Author::Host);
        if list.kind.grants() && is_private() {
            Self::Private
        } else if is_the_hosts && parts.first() == Some(&Part::AnyDepth) {
            Self::Host
        } else {
            Self::Both
        }
    }
}

/// The list that grants the most telling of `rights`, its operation, and the rights that it is for.
pub fn kind_granting(rights: Rights) -> (Kind, &'static str, Rights) {
    let lists = [
        (Kind::Exec, "exec", Rights::EXEC),
        (Kind::Libraries, "exec", Rights::MAP),
        (Kind::Write, "write", CHANGE | Rights::VETTED),
        (Kind::Unix, "unix", Rights::UNIX),
    ];
    lists.into_iter().find(|(_, _, its)| rights.intersects(*its)).unwrap_or((Kind::Read, "read", Rights::READ))
}
