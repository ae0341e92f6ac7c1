//! `detect = ["key_agents"]`: git over ssh and signed commits, through the user's ssh agent and gpg agent.
//!
//! The run gets the agents' sockets, and copies of the public parts of the user's settings. It reads nothing in `~/.ssh`
//! or `~/.gnupg`.

mod git;
mod gpg;
mod ssh;

use std::collections::BTreeMap;
use std::os::unix::fs::FileTypeExt as _;
use std::path::{Path, PathBuf};

use agsh_base::error::describe;
use anyhow::Context as _;

use crate::keys::git::Git;
use crate::project::Project;
use crate::rules::Rules;
use crate::state::StateDirectory;

pub struct Keys {
    pub rules: Rules,
    pub warnings: Vec<String>,
    /// Where the run finds `files`.
    directory: PathBuf,
    files: BTreeMap<String, Vec<u8>>,
}

impl Keys {
    /// Asks git, ssh and gpg for the user's settings. What cannot be found is left out, with a warning.
    pub fn find(project: &Project) -> anyhow::Result<Self> {
        // No agent's directory has a dot in its name.
        let directory = project.state()?.join("keys.d");
        anyhow::ensure!(!directory.is_symlink(), "{} is a link; remove it", directory.display());
        let rules = Rules { write: [directory.clone()].into(), ..Rules::default() };
        let mut keys = Self { rules, warnings: Vec::new(), directory, files: BTreeMap::new() };
        let git = Git::find(project).context("the role `keys` needs git, in a workspace that is not your home")?;
        let agent = project.directory("SSH_AUTH_SOCK").and_then(|path| keys.grant_socket(project, &path));
        if let Some(socket) = &agent {
            keys.rules.env.insert("SSH_AUTH_SOCK".into(), socket.clone());
        }
        let signing = if git.get("gpg.format").as_deref() == Some("ssh") {
            ssh::add_signing(&mut keys, project, &git)
        } else {
            gpg::add_signing(&mut keys, project)
        };
        let remotes = ssh::add_remotes(&mut keys, project, &git);
        keys.warnings.extend([signing, remotes].iter().filter_map(|it| Some(describe(it.as_ref().err()?.as_ref()))));
        Ok(keys)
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
    fn grant_socket(&mut self, project: &Project, path: &Path) -> Option<String> {
        let real = project.resolve_own(path)?;
        real.metadata().ok().filter(|file| file.file_type().is_socket())?;
        self.rules.unix.insert(real.clone());
        self.rules.unguard.insert(real.clone());
        real.into_os_string().into_string().ok()
    }

    /// Gives the run a file, and returns its path.
    fn add_file(&mut self, name: &str, content: impl Into<Vec<u8>>) -> String {
        self.files.insert(name.into(), content.into());
        self.directory.join(name).to_string_lossy().into_owned()
    }
}
