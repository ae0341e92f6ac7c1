//! Stores a launch with the enforcer, for a trigger or for chat.

use std::path::PathBuf;

use agsh_base::home::Home;
use agsh_ipc::launch::{Reply, Request, StoredLaunch};
use anyhow::bail;
use serde::{Deserialize, Serialize};

use crate::run::environment::CallerEnv;
use crate::run::sealed_launch::SealedLaunch;
use crate::run::work::Work;
use crate::services;

/// The part of a stored launch that only the user's own processes parse. It is stored as JSON, so its fields keep their
/// serialized names, and a new field needs a default.
#[derive(Serialize, Deserialize)]
pub(crate) struct LaunchSpec {
    pub work: Work,
    #[serde(rename = "around")]
    pub caller_env: CallerEnv,
    /// The paths whose changes fire the trigger.
    pub watched: Vec<PathBuf>,
    #[serde(default)]
    pub is_unrecorded: bool,
}

/// Stores the launch, and returns its id. The caller passes that id to the broker, which then claims the launch.
pub fn store_launch(
    sealed_launch: SealedLaunch,
    work: Work,
    watched: Vec<PathBuf>,
    home: &Home,
) -> anyhow::Result<String> {
    let SealedLaunch { launch, mut caller_env, logins, is_unrecorded, connection, .. } = sealed_launch;
    if let Some(login) = logins.first() {
        bail!(
            "the login `{}` can be lent only to a run that you start yourself; store a key with `agsh secret set`, \
             and name it in the manifest",
            login.name
        );
    }
    caller_env.keep_only_for(&launch.sealed);
    let spec = LaunchSpec { work, caller_env, watched, is_unrecorded };
    let stored = StoredLaunch { launch, spec: serde_json::to_string(&spec)? };
    let enforcer = services::send_request(&home.launch_socket(), connection, &Request::Store(Box::new(stored)))?;
    match services::receive_reply(&enforcer)?.0 {
        Reply::Stored(id) => Ok(id.to_string()),
        _ => bail!("the enforcer did not store the launch"),
    }
}
