//! What a run may do with one path.

use core::ops::{BitAnd, BitOr, BitOrAssign};

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A set of rights on one path.
///
/// [`Self::WRITE`] and [`Self::VETTED`] together mark git's data, which every process of the run may write, with
/// restrictions. No symlink can be created there. If [`Self::REMOVE`] is missing, only the worker may remove the name.
/// If [`Self::WRITE_DIR`] is missing too, the file can be created but never changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Rights(pub u8);

impl Rights {
    pub const NONE: Self = Self(0);
    /// Read a file, list a directory.
    pub const READ: Self = Self(1);
    /// Create or change anything but a directory.
    pub const WRITE: Self = Self(1 << 1);
    /// Create or change a directory. The ancestors of a denied path have this right without [`Self::WRITE`], because a
    /// symlink in their place would bypass the deny.
    pub const WRITE_DIR: Self = Self(1 << 2);
    /// Remove the name, or rename it away.
    pub const REMOVE: Self = Self(1 << 3);
    /// Run as a program.
    pub const EXEC: Self = Self(1 << 4);
    /// Map as executable memory.
    pub const MAP: Self = Self(1 << 5);
    /// Connect or send to a Unix socket.
    pub const UNIX: Self = Self(1 << 6);
    /// Replaces [`Self::WRITE`] and [`Self::REMOVE`] where only the worker may make a change, after checking it.
    pub const VETTED: Self = Self(1 << 7);
    pub const ALL: Self = Self(u8::MAX);

    #[inline(always)]
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    #[inline(always)]
    pub const fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// Combines the manifest's rights with the result of the guards' automaton. The guards limit only changes, and
    /// `guarded` is what they leave of a full write grant on the same path.
    #[must_use]
    #[inline(always)]
    pub const fn limited_by(self, guarded: Self) -> Self {
        const FILES: Rights = Rights::WRITE.with(Rights::VETTED);
        const CHANGES: Rights = FILES.with(Rights::WRITE_DIR).with(Rights::REMOVE);
        let rest = Self(self.0 & (guarded.0 | !CHANGES.0)).without(FILES);
        if !self.contains(Self::WRITE_DIR) || !guarded.intersects(CHANGES) {
            rest
        } else if self.contains(Self::VETTED) || guarded.0 & FILES.0 == Self::VETTED.0 {
            rest.with(Self::VETTED)
        } else if self.contains(Self::WRITE) {
            Self(rest.0 | guarded.0 & FILES.0)
        } else {
            rest
        }
    }

    #[inline(always)]
    pub const fn allows_symbolic_links(self) -> bool {
        self.contains(Self::WRITE) && !self.contains(Self::VETTED)
    }

    #[inline(always)]
    pub const fn is_write_once(self) -> bool {
        self.contains(Self::WRITE.with(Self::VETTED)) && !self.contains(Self::WRITE_DIR)
    }

    #[must_use]
    #[inline(always)]
    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[must_use]
    #[inline(always)]
    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl BitOr for Rights {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        self.with(other)
    }
}

impl BitOrAssign for Rights {
    #[inline(always)]
    fn bitor_assign(&mut self, other: Self) {
        *self = self.with(other);
    }
}

impl BitAnd for Rights {
    type Output = Self;

    #[inline(always)]
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}
