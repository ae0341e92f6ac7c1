//! The rules and the files by which a run reaches the user's key agents.

use std::collections::BTreeMap;
use std::os::unix::fs::FileTypeExt as _;
use std::path::{Path, PathBuf};

use anyhow::Context as _;

use crate::project::Project;
use crate::rules::Rules;
use crate::state::StateDirectory;

pub struct Keys {
    pub rules: Rules,
    pub warnings: Vec<String>,
    /// Where the run finds `files`.
    pub(super) directory: PathBuf,
    pub(super) files: BTreeMap<String, Vec<u8>>,
}

impl Keys {
    pub(super) fn new(project: &Project) -> anyhow::Result<Self> {
        // No agent's directory has a dot in its name.
        let directory = project.state()?.join("keys.d");
        anyhow::ensure!(!directory.is_symlink(), "{} is a link; remove it", directory.display());
        let rules = Rules { write: [directory.clone()].into(), ..Rules::default() };
        Ok(Self { rules, warnings: Vec::new(), directory, files: BTreeMap::new() })
    }

    /// Creates the run's files.
    pub fn prepare(&self) -> anyhow::Result<()> {
        let prepare = || {
            let directory = StateDirectory::open(&self.directory)?;
            self.files.iter().try_for_each(|(name, content)| directory.write(name, content))
        };
        prepare().with_context(|| format!("cannot prepare {}", self.directory.display()))
    }

    /// Lets the run connect to the socket at `path`, if there is one, and returns its real path.
    pub(super) fn grant_socket(&mut self, project: &Project, path: &Path) -> Option<String> {
        let real = project.resolve_own(path)?;
        real.metadata().ok().filter(|file| file.file_type().is_socket())?;
        self.rules.unix.insert(real.clone());
        self.rules.unguard.insert(real.clone());
        real.into_os_string().into_string().ok()
    }

    /// Gives the run a file, and returns its path.
    pub(super) fn add_file(&mut self, name: &str, content: impl Into<Vec<u8>>) -> String {
        self.files.insert(name.into(), content.into());
        self.directory.join(name).to_string_lossy().into_owned()
    }
}
