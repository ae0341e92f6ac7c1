//! How a matching rule affects a path's rights. The compiler and the evaluator both use this module, so they agree.

use std::ops::{BitOr, BitOrAssign};
use std::path::PathBuf;

use agsh_common::rights::Rights;
use agsh_patterns::pattern::{Part, Pattern};

use crate::model::rules::{Author, Kind, List};

/// All rights that modify a file or a directory.
pub(crate) const CHANGE: Rights = Rights::WRITE.with(Rights::WRITE_DIR).with(Rights::REMOVE);
const RUN: Rights = Rights::EXEC.with(Rights::MAP);

/// The combined effect of a set of rules. Combine two effects with `|`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Effect {
    pub granted: Rights,
    pub denied: Rights,
    /// The rights that the ceiling allows. Only the subset checks use them, and [`Self::rights`] ignores them.
    pub allowed_by_ceiling: Rights,
    pub conditions: Conditions,
}

/// Limits on how a path that is granted for writing may be changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Conditions(u8);

impl Conditions {
    /// The path is an ancestor of a protected path. It may only be a directory, since a symlink there would bypass the
    /// protection.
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
    /// Returns the effect on an ancestor of a path that a rule of this kind protects. For [`Kind::RestoreOnly`], git
    /// may restore a symlink at the ancestor, just as it may restore the protected file.
    pub(crate) fn for_ancestor_of(kind: Kind) -> Self {
        let vetted = if kind == Kind::RestoreOnly { Conditions::VETTED } else { Conditions::default() };
        Self { conditions: Conditions::DIRECTORY_ONLY.with(vetted), ..Self::default() }
    }

    /// Whether the path is an ancestor of a protected path.
    pub fn is_protected_ancestor(self) -> bool {
        self.conditions.contains(Conditions::DIRECTORY_ONLY)
    }

    /// Returns the effect of a rule of this kind on a path that it matches.
    pub fn of(kind: Kind) -> Self {
        let none = Self::default();
        let grant = |rights| Self { granted: Rights::READ | rights, ..none };
        let deny = |denied| Self { denied, ..none };
        let limit = |conditions| Self { conditions, ..none };
        match kind {
            Kind::Read | Kind::Listing => grant(Rights::NONE),
            Kind::Write => grant(CHANGE),
            // A fresh tmpfs contains no host files, so the ceiling always allows using it.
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

    /// Returns the rights that are granted and not denied, ignoring the conditions.
    pub fn declared(self) -> Rights {
        self.granted.without(self.denied)
    }

    /// Returns the final rights, with the conditions encoded in the bit combinations that [`Rights`] describes.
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

/// Whether a rule of this kind also applies [`Effect::for_ancestor_of`] to the ancestors of its paths.
pub(crate) fn protects_ancestors(kind: Kind) -> bool {
    matches!(kind, Kind::Deny | Kind::DenyWrite | Kind::Vetted | Kind::RestoreOnly | Kind::NoRemove)
}

/// Device paths beneath which no file can be created. Rules with [`Reach::Host`] skip them, which saves states.
pub(crate) const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/tty", "/dev/ptmx", "/dev/pts"];

/// The pattern by which `drop = ["write"]` denies changes. It has [`Reach::Host`], so the private directories stay
/// writable.
pub(crate) const EVERY_HOST_FILE: &str = "/**/*";

/// Whether a pattern applies to the run's own files in a private directory, to the host's files, or to both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reach {
    Both,
    /// Only the run's own files. A grant of a private directory must not open the host paths that are mounted back into
    /// it.
    Private,
    /// Only the host's files. This is for a `/**/name` protection from the floor or a guard, which is needless in a
    /// private directory because nothing there outlives the run.
    Host,
}

impl Reach {
    pub(crate) fn of(pattern: &Pattern, list: &List, private_dirs: &[PathBuf]) -> Self {
        let Pattern::Path(parts) = pattern else { return Self::Both };
        let is_private = || pattern.as_literal().is_some_and(|path| private_dirs.contains(&path));
        let is_the_hosts =
            (list.author.is_layer() && list.kind == Kind::DenyWrite && pattern.to_string() == EVERY_HOST_FILE)
                || list.author.is_guard()
                || (list.kind, list.author) == (Kind::DenyWrite, Author::Host);
        if list.kind.grants() && is_private() {
            Self::Private
        } else if is_the_hosts && parts.first() == Some(&Part::AnyDepth) {
            Self::Host
        } else {
            Self::Both
        }
    }
}

/// Picks the most specific of `rights`. Returns the kind of list that grants it, the name of the operation, and the
/// rights which that kind stands for.
pub fn kind_granting(rights: Rights) -> (Kind, &'static str, Rights) {
    let lists = [
        (Kind::Exec, "exec", Rights::EXEC),
        (Kind::Libraries, "exec", Rights::MAP),
        (Kind::Write, "write", CHANGE | Rights::VETTED),
        (Kind::Unix, "unix", Rights::UNIX),
    ];
    lists.into_iter().find(|(_, _, its)| rights.intersects(*its)).unwrap_or((Kind::Read, "read", Rights::READ))
}
