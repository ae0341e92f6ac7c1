//! The operations for which a launch needs the broker. They use gRPC, which this crate does not link, so
//! `agsh-client` implements them.

use agsh_agents::Login;
use agsh_base::home::Home;
use agsh_changes::evidence::LogReader;
use agsh_ipc::ending::Ending;
use agsh_ipc::run::{Agent, RunId};
use agsh_policy::{Limits, SealedManifest};

use crate::companion::Companion;
use crate::denial_report::DenialReport;
use crate::prompt::Attendance;
use crate::run::passed_over::PassedOver;

pub trait BrokerClient {
    /// Caps `sealed` to what the caller's agent identity `name` may hold. The broker checks that this was done.
    fn cap_to_identity(&self, home: &Home, name: &str, sealed: &mut SealedManifest) -> anyhow::Result<Agent>;

    /// Lends a run that has no parent the secrets whose values come from this side. They are lent until the result is
    /// dropped.
    fn lend_secrets(
        &self,
        home: &Home,
        run: RunId,
        sealed: &SealedManifest,
        logins: Vec<Login>,
    ) -> anyhow::Result<Option<Companion>>;

    /// Tells the broker that a person is at the terminal of a run that has no parent. Returns `None` if they may not
    /// answer its requests.
    fn attend(&self, home: &Home, run: RunId) -> Option<Attendance>;

    /// Returns what reads the log for the record of a run's changes. It connects only when it is used.
    fn log_reader(&self, home: &Home) -> Box<dyn LogReader>;

    /// Reads what a run that has ended and its descendants were denied.
    fn read_denials(&self, home: &Home, run: RunId) -> anyhow::Result<DenialReport>;

    /// Writes the denials and limits that a run hit to standard error.
    fn show_footer(&self, home: &Home, ended: &Ended);
}

/// What the caller knows of a run that is over.
pub struct Ended {
    /// The run, followed by its engine if it has one.
    pub runs: Vec<RunId>,
    /// The sandbox of each local server, with the server's name.
    pub servers: Vec<(RunId, String)>,
    pub limits: Limits,
    pub is_observing: bool,
    pub ending: Option<Ending>,
    pub exit_code: u8,
    pub passed_over: PassedOver,
}
