//! A top-level launch that is ready to be started or stored.

use agsh_ipc::launch::Launch;

use crate::run::environment::CallerEnv;
use crate::services::Connection;

pub struct SealedLaunch {
    /// The request to the enforcer, with the sealed manifest.
    pub launch: Launch,
    /// What the run inherits from its caller. At a start, this goes straight to the worker.
    pub(crate) caller_env: CallerEnv,
    /// A connection that was made as the run's user, over which the request can be sent.
    pub(crate) connection: Option<Connection>,
}
