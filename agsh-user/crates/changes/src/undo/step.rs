//! What an undo does, and what it leaves.

use std::fmt;
use std::path::PathBuf;

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_jobs::changes::UndoStep;

use crate::scope::Scope;
use crate::state::{Gap, State};

#[derive(Default)]
pub struct Plan {
    /// Sorted by path.
    pub steps: Vec<Step>,
    pub left: Vec<Left>,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub path: PathBuf,
    pub current: State,
    pub target: State,
}

#[derive(Clone, Debug)]
pub struct Left {
    pub path: PathBuf,
    pub reason: Reason,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    ChangedByOther,
    /// The call with this id changed it later.
    ChangedByCall(String),
    /// Another part of the same repository was changed since.
    RepositoryMovedOn,
    NotKept(Gap),
    /// The run moved this file from the given path, and the store has no copy to put there.
    OnlyCopy(PathBuf),
    Unlisted(Gap),
    DirectoryGone,
    NotEmpty,
    Rebuildable,
    NotAllowed,
    Failed(String),
}

impl Reason {
    /// Whether the user lacks something that they asked to get back. What a tool can rebuild does not count.
    pub fn is_shortfall(&self) -> bool {
        !matches!(self, Self::Rebuildable | Self::NotEmpty)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ChangedByOther => write!(formatter, "someone else has changed it since"),
            Self::ChangedByCall(id) => write!(formatter, "call {id} changed it later; undo that first"),
            Self::RepositoryMovedOn => write!(formatter, "the repository's refs or index have changed since"),
            Self::NotKept(why) => write!(formatter, "there is no copy of it ({why})"),
            Self::OnlyCopy(from) => {
                write!(formatter, "it is the only copy of {}; move it back yourself", text::from_os(from))
            }
            Self::Unlisted(why) => write!(formatter, "it may hold further changes ({why} at the run's end)"),
            Self::DirectoryGone => write!(formatter, "its directory is gone"),
            Self::NotEmpty => write!(formatter, "it still holds other files"),
            Self::Rebuildable => write!(formatter, "it is not kept, since a tool can rebuild it"),
            Self::NotAllowed => write!(formatter, "this run may not change it"),
            Self::Failed(error) => formatter.write_str(error),
        }
    }
}

impl Step {
    /// Whether what is at the path must go, or else is only given another mode.
    pub(super) fn replaces(&self) -> bool {
        !(self.current.is_directory() && self.target.is_directory())
    }

    pub(crate) fn rights(&self, scope: &Scope) -> UndoStep {
        let mut need = match self.target {
            State::Absent => Rights::NONE,
            State::Directory { mode } if mode & 0o500 == 0o500 => Rights::WRITE_DIR,
            _ => Rights::WRITE,
        };
        let changes_type = self.current.is_directory() != self.target.is_directory();
        if self.target.is_absent() || (changes_type && !self.current.is_absent()) {
            // A run lacks the right to remove a ref, and has git do it.
            need |= if scope.git_dir_of(&self.path).is_some() { Rights::WRITE } else { Rights::REMOVE };
        }
        UndoStep {
            path: text::from_path(&self.path),
            need: need.0,
            makes_link: matches!(self.target, State::Link { .. }),
        }
    }
}
