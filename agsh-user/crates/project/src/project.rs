//! A workspace, its user, and the directories that last between its runs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use agsh_base::hash::sha256_hex;
use agsh_base::text;
use anyhow::ensure;

use crate::outside;

/// Enough of a hash that no two of a user's projects share a directory.
const HASH_DIGITS: usize = 16;
const MAX_NAME_CHARS: usize = 24;

#[derive(Clone)]
pub struct Project {
    /// A real path.
    pub workspace: PathBuf,
    /// The real path of the user's home directory.
    pub home: PathBuf,
    /// agsh's configuration directory, which no run can reach.
    pub config: PathBuf,
    /// The user's environment.
    pub variables: BTreeMap<String, String>,
}

impl Project {
    /// Returns the directory for the history and settings of this project's agents. It may not exist yet.
    pub fn state(&self) -> anyhow::Result<PathBuf> {
        self.beneath("XDG_STATE_HOME", ".local/state")
    }

    /// Returns the directory for this project's caches. It may not exist yet.
    pub fn cache(&self) -> anyhow::Result<PathBuf> {
        self.beneath("XDG_CACHE_HOME", ".cache")
    }

    fn beneath(&self, variable: &str, default: &str) -> anyhow::Result<PathBuf> {
        let base = self.directory(variable).unwrap_or_else(|| self.home.join(default));
        let name = text::from_os(self.workspace.file_name().unwrap_or_default());
        let name: String = name.chars().filter(char::is_ascii_alphanumeric).take(MAX_NAME_CHARS).collect();
        let hash = sha256_hex(self.workspace.as_os_str().as_encoded_bytes());
        let directory = real_path(&base).join("agsh").join(format!("{name}-{}", &hash[..HASH_DIGITS]));
        // The run is granted this directory, so a link here would choose what it is granted.
        ensure!(real_path(&directory) == directory, "{} leads through a link; remove the link", directory.display());
        Ok(directory)
    }

    /// Returns the user's variables, without those that name a place where a run could have put settings or code.
    pub(crate) fn variables_outside_workspace(&self) -> BTreeMap<String, String> {
        let mut variables = self.variables.clone();
        outside::keep_safe_variables(&mut variables, &self.workspace, |_| false);
        variables.insert("HOME".into(), text::from_os(&self.home));
        variables
    }

    /// Returns the real path of one of the user's own files, unless a run could have chosen it. In a workspace that holds
    /// the home, it is the guards that protect such files.
    pub fn resolve_own(&self, path: &Path) -> Option<PathBuf> {
        if self.home.starts_with(&self.workspace) {
            return path.canonicalize().ok();
        }
        outside::resolve(path, &self.workspace)
    }

    /// Returns the value of one of the user's variables, unless it is empty.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Returns the value of a variable that names a directory, unless it is relative.
    pub fn directory(&self, variable: &str) -> Option<PathBuf> {
        self.variable(variable).map(PathBuf::from).filter(|path| path.is_absolute())
    }
}

/// Resolves the links in the part of `path` that exists.
fn real_path(path: &Path) -> PathBuf {
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Ok(real), ..) => real,
        // A link that leads nowhere could lead somewhere later.
        (Err(_), ..) if path.is_symlink() => PathBuf::new(),
        (Err(_), Some(parent), Some(name)) => real_path(parent).join(name),
        (Err(_), ..) => path.into(),
    }
}
