//! The shell-like state of a run: its working directory and the names of its variables.

use std::collections::BTreeSet;
use std::path::Path;

use agsh_base::text;

/// The state that a run's calls have set. After a restart of the broker, it is rebuilt from their results in the log.
pub(crate) struct Session {
    pub cwd: String,
    /// The names of the variables that are set. Only the worker has their values, so that those never reach a disk.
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
