//! What a matching rule does to a path's rights. The compiler and the judge both go by this.

use std::ops::{BitOr, BitOrAssign};

use agsh_common::rights::Rights;

use super::pattern::{Part, Pattern};
use super::rules::{Author, Kind, List};
use super::sealed::Sealed;

/// Every way to change something.
pub const CHANGE: Rights = Rights::WRITE.with(Rights::WRITE_DIR).with(Rights::REMOVE);
const RUN: Rights = Rights::EXEC.with(Rights::MAP);

/// The sum of some rules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Effect {
    pub granted: Rights,
    pub denied: Rights,
    /// What the ceiling allows. It plays no part in [`Self::rights`].
    pub tolerated: Rights,
    /// The name leads to a protected path, so a link in its place would lead around the protection.
    pub directory_only: bool,
    pub vetted: bool,
}

impl Effect {
    pub fn directory_only() -> Self {
        Self { directory_only: true, ..Self::default() }
    }

    pub fn of(kind: Kind) -> Self {
        let none = Self::default();
        let grant = |rights| Self { granted: Rights::READ | rights, ..none };
        let deny = |denied| Self { denied, ..none };
        match kind {
            Kind::Read | Kind::Listing => grant(Rights::NONE),
            Kind::Write => grant(CHANGE),
            // A fresh tmpfs holds nothing of the host's, so no ceiling bounds its use.
            Kind::Private => Self { tolerated: Rights::READ | CHANGE, ..grant(CHANGE) },
            Kind::Exec => grant(RUN),
            Kind::Libraries => grant(Rights::MAP),
            Kind::Unix => Self { granted: Rights::UNIX, ..none },
            Kind::Deny => deny(Rights::ALL),
            Kind::DenyWrite => deny(CHANGE | Rights::VETTED),
            Kind::ExecDeny => deny(RUN),
            Kind::NetDeny => deny(Rights::UNIX),
            Kind::Vetted => Self { vetted: true, ..none },
            _ => none,
        }
    }

    /// What is granted and not denied.
    pub fn declared(self) -> Rights {
        self.granted.without(self.denied)
    }

    pub fn rights(self) -> Rights {
        let rights = self.declared();
        if self.vetted && rights.contains(Rights::WRITE) {
            rights.without(Rights::WRITE) | Rights::VETTED
        } else if self.directory_only {
            rights.without(Rights::WRITE)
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
            tolerated: self.tolerated | other.tolerated,
            directory_only: self.directory_only | other.directory_only,
            vetted: self.vetted | other.vetted,
        }
    }
}

impl BitOrAssign for Effect {
    fn bitor_assign(&mut self, other: Self) {
        *self = *self | other;
    }
}

/// Whether the names on the way to a rule of this kind are [`Effect::directory_only`].
pub fn guards_the_way(kind: Kind) -> bool {
    matches!(kind, Kind::Deny | Kind::DenyWrite | Kind::Vetted)
}

/// On which side of a private directory's mount a pattern applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reach {
    Both,
    /// A grant of the private directory itself, which must not open up the kept paths.
    Private,
    /// The floor's protection of a name wherever it is. Nothing in a private directory outlasts the run.
    Host,
}

impl Reach {
    pub fn of(pattern: &Pattern, list: &List, sealed: &Sealed) -> Self {
        let Pattern::Path(parts) = pattern else { return Self::Both };
        let is_private = || pattern.as_literal().is_some_and(|path| sealed.private.contains(&path));
        if list.kind.grants() && is_private() {
            Self::Private
        } else if (list.kind, list.author, parts.first()) == (Kind::DenyWrite, Author::Host, Some(&Part::AnyDepth)) {
            Self::Host
        } else {
            Self::Both
        }
    }
}
