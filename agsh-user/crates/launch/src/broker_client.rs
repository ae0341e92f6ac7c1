//! The operations for which a launch needs the broker. They use gRPC, which this crate does not link, so
//! `agsh-client` implements them.

use agsh_base::home::Home;
use agsh_ipc::ending::Ending;
use agsh_ipc::run::{Agent, RunId};
use agsh_policy::{Limits, SealedManifest};

use crate::companion::Companion;

pub trait BrokerClient {
    /// Caps `sealed` to what the caller's agent identity `name` may hold. The broker checks that this was done.
    fn cap_to_identity(&self, home: &Home, name: &str, sealed: &mut SealedManifest) -> anyhow::Result<Agent>;

    /// Lends a run that has no parent the secrets whose values come from this side. They are lent until the result is
    /// dropped.
    fn lend_secrets(&self, home: &Home, run: RunId, sealed: &SealedManifest) -> anyhow::Result<Option<Companion>>;

    /// Writes the denials and limits that a run hit to standard error. `runs` holds the run, followed by its engine if
    /// it has one.
    fn show_footer(&self, home: &Home, runs: &[RunId], limits: &Limits, ending: Option<Ending>, exit_code: u8);
}
