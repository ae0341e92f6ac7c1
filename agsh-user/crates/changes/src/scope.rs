//! Which paths are recorded, and what each one is to git.

use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use agsh_jobs::changes::REBUILDABLE;
use nix::fcntl::AtFlags;
use nix::sys::stat::fstatat;
use serde::{Deserialize, Serialize};

use crate::state::{path_text, path_texts};

/// Directories that are rebuildable if they have one of the markers. A marker alone is not enough, since a run could
/// put one into any directory, to keep it out of the store in the next run.
const REBUILDABLE_IF_MARKED: [(&str, &[&str]); 4] = [
    ("target", &["CACHEDIR.TAG", "maven-status"]),
    (".venv", &["pyvenv.cfg"]),
    ("venv", &["pyvenv.cfg"]),
    ("env", &["pyvenv.cfg"]),
];
/// What agsh itself keeps in a git directory.
const OWN_GIT_DATA: [&str; 3] = ["agsh", "refs/agsh", "logs/refs/agsh"];

/// All paths are real and absolute.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scope {
    #[serde(with = "path_text")]
    pub workspace: PathBuf,
    /// The directory that the paths of a patch start from, which is the top of the workspace's repository.
    #[serde(with = "path_text")]
    pub top: PathBuf,
    /// The git directories that the run may write. They are recorded too, if they are outside the workspace.
    #[serde(with = "path_texts")]
    pub git_dirs: Vec<PathBuf>,
    /// What is left out, with all that is beneath it. It is sorted.
    #[serde(with = "path_texts")]
    pub excluded: Vec<PathBuf>,
    /// As in [`crate::settings::Settings`].
    pub rebuildable: Vec<String>,
}

/// The role of a file in a git directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GitPart {
    /// `HEAD`, a ref or the index. These make sense only together.
    RefOrIndex,
    /// An object, which later commits may need.
    Object,
    /// The reflog of `HEAD`, which keeps git from pruning the commits that an undo has dropped.
    Reflog,
    Other,
}

impl Scope {
    /// Returns the directories from which a scan starts. None is beneath another.
    pub(crate) fn roots(&self) -> Vec<&Path> {
        let mut roots: Vec<&Path> = self.git_dirs.iter().chain([&self.workspace]).map(PathBuf::as_path).collect();
        roots.sort();
        roots.dedup_by(|inner, outer| inner.starts_with(outer));
        roots
    }

    pub(crate) fn excludes(&self, path: &Path) -> bool {
        if path.ends_with("agsh")
            && let Some((_, inside)) = self.git_dir_of(path)
            && OWN_GIT_DATA.iter().any(|own| inside == Path::new(own))
        {
            return true;
        }
        self.excluded.binary_search_by(|excluded| excluded.as_path().cmp(path)).is_ok()
    }

    /// Whether the directory at `path`, which is an entry of the directory `parent`, can be rebuilt.
    pub(crate) fn is_rebuildable(&self, parent: BorrowedFd<'_>, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default();
        let has = |marker: &&str| fstatat(parent, &Path::new(name).join(marker), AtFlags::AT_SYMLINK_NOFOLLOW).is_ok();
        let is_named = |known: &str| name == OsStr::new(known);
        let looks_rebuildable =
            REBUILDABLE.into_iter().chain(self.rebuildable.iter().map(String::as_str)).any(is_named)
                || REBUILDABLE_IF_MARKED.iter().any(|(known, markers)| is_named(known) && markers.iter().any(has));
        // A branch can have any name.
        looks_rebuildable && path != self.workspace && self.git_dir_of(path).is_none()
    }

    /// Splits a path in a git directory into that directory and the rest.
    pub fn git_dir_of<'a>(&self, path: &'a Path) -> Option<(&'a Path, &'a Path)> {
        let is_git_dir = |directory: &&Path| {
            (directory.ends_with(".git") && directory.starts_with(&self.workspace))
                || self.git_dirs.iter().any(|known| known == directory)
        };
        let git_dir = path.ancestors().find(is_git_dir)?;
        Some((git_dir, path.strip_prefix(git_dir).ok()?))
    }

    pub fn git_part(&self, path: &Path) -> Option<GitPart> {
        let (_, inside) = self.git_dir_of(path)?;
        let is_under = |names: &[&str]| names.iter().any(|name| inside.starts_with(name));
        Some(if is_under(&["objects", "lfs"]) {
            GitPart::Object
        } else if is_under(&["logs/HEAD"]) {
            GitPart::Reflog
        } else if is_under(&["HEAD", "index", "refs", "packed-refs", "reftable"]) && !is_under(&["refs/remotes"]) {
            GitPart::RefOrIndex
        } else {
            GitPart::Other
        })
    }

    pub(crate) fn is_git_index(&self, path: &Path) -> bool {
        path.ends_with("index") && self.git_dir_of(path).is_some_and(|(_, inside)| inside == Path::new("index"))
    }

    /// Returns `path` as a user in the workspace would write it.
    pub fn relative<'a>(&self, path: &'a Path) -> &'a Path {
        match path.strip_prefix(&self.workspace) {
            Ok(inside) if inside.as_os_str().is_empty() => Path::new("."),
            Ok(inside) => inside,
            Err(_) => path,
        }
    }
}
