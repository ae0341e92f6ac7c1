//! `detect = ["key_agents"]`: git over ssh and signed commits, through the user's ssh agent and gpg agent.
//!
//! The run gets the agents' sockets, and copies of the public parts of the user's settings. It reads nothing in `~/.ssh`
//! or `~/.gnupg`.

mod access;
mod git;
mod gpg;
mod ssh;

use agsh_base::error::describe;
use anyhow::Context as _;

pub use crate::keys::access::Keys;
use crate::keys::git::Git;
use crate::project::Project;

/// Asks git, ssh and gpg for the user's settings. What cannot be found is left out, with a warning.
pub fn find(project: &Project) -> anyhow::Result<Keys> {
    let mut keys = Keys::new(project)?;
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
