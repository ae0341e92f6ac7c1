//! Where agsh keeps its configuration, state and sockets.

use std::path::{Path, PathBuf};

/// The environment variable that puts the configuration, the state and the sockets under one directory.
pub const HOME_VARIABLE: &str = "AGSH_HOME";
/// The environment variable in which every program of a run gets the run's id.
pub const RUN_VARIABLE: &str = "AGSH_RUN_ID";

/// Where a user's configuration is in their home directory, unless `XDG_CONFIG_HOME` moves it.
pub const USER_CONFIG: &str = ".config/agsh";

/// Where the store of what a user's runs have changed is in their home directory. `XDG_STATE_HOME` does not move it, so
/// that the floor of every run can name it.
const USER_CHANGES: &str = ".local/state/agsh/changes";

/// The directories of one installation.
#[derive(Clone, Debug)]
pub struct Home {
    /// The value of `AGSH_HOME`, if it is set.
    pub moved_to: Option<PathBuf>,
    /// The directory of the operator's `host.toml`, `daemon.toml` and `roles/`.
    pub config: PathBuf,
    /// The directory of the data that survives a reboot. Only the broker may enter it.
    pub state: PathBuf,
    /// The directory of the sockets, with a subdirectory for each live run.
    pub runtime: PathBuf,
    /// The directory of the user's own roles and secret commands. It is set only where agsh acts as that user.
    pub user_config: Option<PathBuf>,
}

impl Home {
    pub fn from_env() -> Self {
        match std::env::var_os(HOME_VARIABLE).filter(|dir| !dir.is_empty()) {
            Some(dir) => Self::at(Path::new(&dir)),
            None => Self::system(),
        }
    }

    /// The machine's own installation, which is used without `AGSH_HOME`.
    pub fn system() -> Self {
        Self {
            moved_to: None,
            config: "/etc/agsh".into(),
            state: "/var/lib/agsh".into(),
            runtime: "/run/agsh".into(),
            user_config: None,
        }
    }

    pub fn at(dir: &Path) -> Self {
        let dir = dir.canonicalize().or_else(|_| std::path::absolute(dir)).unwrap_or_else(|_| dir.into());
        Self {
            config: dir.join("etc"),
            state: dir.join("state"),
            runtime: dir.join("run"),
            moved_to: Some(dir),
            user_config: None,
        }
    }

    pub fn settings(&self) -> PathBuf {
        self.config.join("daemon.toml")
    }

    pub fn host_policy(&self) -> PathBuf {
        self.config.join("host.toml")
    }

    /// The directory of the key that signs the log. It is apart from `state`, in which the broker could replace it.
    pub fn keys(&self) -> PathBuf {
        self.moved_to.as_ref().map_or_else(|| "/var/lib/agsh-keys".into(), |top| top.join("keys"))
    }

    /// The public half of that key, in PEM.
    pub fn public_key(&self) -> PathBuf {
        self.keys().join("log.pub")
    }

    pub fn private_key(&self) -> PathBuf {
        self.keys().join("log.key")
    }

    pub fn log(&self) -> PathBuf {
        self.state.join("log.sqlite")
    }

    /// The socket on which the enforcer accepts requests to start a run.
    pub fn launch_socket(&self) -> PathBuf {
        self.runtime.join("launch.sock")
    }

    /// The socket of the human door, which serves the gRPC API.
    pub fn grpc_socket(&self) -> PathBuf {
        self.runtime.join("grpc.sock")
    }

    /// The file that lists the addresses of the human door's TCP listeners, one per line.
    pub fn listeners(&self) -> PathBuf {
        self.runtime.join("listeners")
    }

    /// The file that has the board's URL, or is empty if the board is off.
    pub fn board_url(&self) -> PathBuf {
        self.runtime.join("board")
    }

    /// The socket of the agent door. It is in a subdirectory, which is the only part of `runtime` that a run may reach.
    pub fn agent_socket(&self) -> PathBuf {
        self.runtime.join("door/agent.sock")
    }

    /// The socket on which the enforcer accepts a run's requests to start a child run.
    pub fn spawn_socket(&self) -> PathBuf {
        self.runtime.join("door/spawn.sock")
    }

    /// The directory that holds a file of trusted CA certificates for each run that has a proxy.
    pub fn trust(&self) -> PathBuf {
        self.runtime.join("door/trust")
    }

    /// With `AGSH_HOME`, the directory that holds each user's store of changes.
    pub fn all_changes(&self) -> Option<PathBuf> {
        self.moved_to.as_ref().map(|top| top.join("changes"))
    }

    /// The store of changes of the user `uid`, whose home directory is `user_home`.
    pub fn changes(&self, uid: u32, user_home: &Path) -> PathBuf {
        self.all_changes().map_or_else(|| user_home.join(USER_CHANGES), |all| all.join(uid.to_string()))
    }

    pub fn runs(&self) -> PathBuf {
        self.runtime.join("runs")
    }
}
