//! A top-level launch that is ready to be started or stored.

use std::path::PathBuf;

use agsh_agents::Login;
use agsh_ipc::launch::Launch;
use agsh_project::amend::ManifestFile;

use crate::run::environment::CallerEnv;
use crate::services::Connection;

pub struct SealedLaunch {
    /// The request to the enforcer, with the sealed manifest.
    pub launch: Launch,
    /// What the run inherits from its caller. At a start, this goes straight to the worker.
    pub(crate) caller_env: CallerEnv,
    /// The credentials of the user's that this process lends to the run.
    pub(crate) logins: Vec<Login>,
    /// What is executed for the command's first word, if that is the name of an agent.
    pub(crate) program: Option<PathBuf>,
    /// The file to which the user can add rights at the prompt.
    pub(crate) manifest_file: Option<ManifestFile>,
    /// Whether the run's changes are not to be recorded.
    pub(crate) is_unrecorded: bool,
    /// A connection that was made as the run's user, over which the request can be sent.
    pub(crate) connection: Option<Connection>,
}
