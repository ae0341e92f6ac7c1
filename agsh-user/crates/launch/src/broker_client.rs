//! The two things that a launch needs from the broker. They take gRPC, which this crate does not link.

use agsh_base::home::Home;
use agsh_ipc::ending::Ending;
use agsh_ipc::run::{Agent, RunId};
use agsh_policy::{Limits, SealedManifest};

pub trait BrokerClient {
    /// Caps `sealed` to what the caller's agent identity `name` may hold.
    fn cap_to_identity(&self, home: &Home, name: &str, sealed: &mut SealedManifest) -> anyhow::Result<Agent>;

    /// Writes to standard error which denials and limits a run has met. `runs` has the run and then its engine, if it
    /// has one.
    fn show_footer(&self, home: &Home, runs: &[RunId], limits: &Limits, ending: Option<Ending>, exit_code: u8);
}
