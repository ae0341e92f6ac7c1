//! Gives `agsh-launch` what it needs from the broker, over gRPC.

use agsh_base::home::Home;
use agsh_ipc::ending::Ending;
use agsh_ipc::run::{Agent, RunId};
use agsh_launch::BrokerClient;
use agsh_policy::{Limits, SealedManifest};

use crate::commands::identity;
use crate::footer;

pub(crate) struct GrpcBroker;

impl BrokerClient for GrpcBroker {
    fn cap_to_identity(&self, home: &Home, name: &str, sealed: &mut SealedManifest) -> anyhow::Result<Agent> {
        identity::cap(home, name, sealed)
    }

    fn show_footer(&self, home: &Home, runs: &[RunId], limits: &Limits, ending: Option<Ending>, exit_code: u8) {
        footer::show(home, runs, limits, ending, exit_code);
    }
}
