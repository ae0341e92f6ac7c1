//! The shell-like state of a run: its working directory and the names of its variables.

use std::collections::BTreeSet;
use std::path::Path;

use agsh_base::text;

/// What a run's calls have set. After a restart, it is rebuilt from their results in the log.
pub(crate) struct Session {
    pub cwd: String,
    /// Only names. The worker has the values, so that they are on no disk.
    pub variables: BTreeSet<String>,
}

impl Session {
    pub(crate) fn at(workspace: &Path) -> Self {
        Self { cwd: text::from_path(workspace), variables: BTreeSet::new() }
    }

    pub(crate) fn record_variable(&mut self, name: &str, is_set: bool) {
        if is_set {
            self.variables.insert(name.into());
        } else {
            self.variables.remove(name);
        }
    }
}
