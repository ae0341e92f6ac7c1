//! Where agsh keeps its configuration, state and sockets.

use std::path::{Path, PathBuf};

/// The variable that moves everything under one directory.
pub const HOME_VARIABLE: &str = "AGSH_HOME";
/// The variable that holds the run's id, for every program of a run.
pub const RUN_VARIABLE: &str = "AGSH_RUN_ID";

/// The directories of one installation.
#[derive(Clone, Debug)]
pub struct Home {
    /// The value of `AGSH_HOME`, if it is set.
    pub moved_to: Option<PathBuf>,
    /// The operator's `host.toml` and `roles/`.
    pub config: PathBuf,
    /// What outlasts a reboot. Only the broker may enter it.
    pub state: PathBuf,
    /// Sockets, and a directory for each live run.
    pub runtime: PathBuf,
}

impl Home {
    pub fn from_env() -> Self {
        match std::env::var_os(HOME_VARIABLE).filter(|dir| !dir.is_empty()) {
            Some(dir) => Self::at(Path::new(&dir)),
            None => Self {
                moved_to: None,
                config: "/etc/agsh".into(),
                state: "/var/lib/agsh".into(),
                runtime: "/run/agsh".into(),
            },
        }
    }

    pub fn at(dir: &Path) -> Self {
        let dir = dir.canonicalize().or_else(|_| std::path::absolute(dir)).unwrap_or_else(|_| dir.into());
        Self { config: dir.join("etc"), state: dir.join("state"), runtime: dir.join("run"), moved_to: Some(dir) }
    }

    pub fn settings(&self) -> PathBuf {
        self.config.join("daemon.toml")
    }

    pub fn log(&self) -> PathBuf {
        self.state.join("log.sqlite")
    }

    /// Where the enforcer takes requests to start a run.
    pub fn launch_socket(&self) -> PathBuf {
        self.runtime.join("launch.sock")
    }

    /// The human door.
    pub fn grpc_socket(&self) -> PathBuf {
        self.runtime.join("grpc.sock")
    }

    /// The addresses of the human door's TCP listeners, one a line.
    pub fn listeners(&self) -> PathBuf {
        self.runtime.join("listeners")
    }

    /// The agent door. It has a directory to itself, which is all of `runtime` that a run may reach.
    pub fn agent_socket(&self) -> PathBuf {
        self.runtime.join("door/agent.sock")
    }

    /// Where the enforcer takes a run's requests to start a child.
    pub fn spawn_socket(&self) -> PathBuf {
        self.runtime.join("door/spawn.sock")
    }

    /// Beside the agent door: a file of certificates for each run that has a proxy.
    pub fn trust(&self) -> PathBuf {
        self.runtime.join("door/trust")
    }

    pub fn runs(&self) -> PathBuf {
        self.runtime.join("runs")
    }
}
