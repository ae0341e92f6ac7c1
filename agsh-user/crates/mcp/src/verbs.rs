//! The interface through which the MCP server lists and calls a run's verbs.

use agsh_api::agent_socket::Outcome;
use agsh_api::result_limit::ResultLimit;
use agsh_api::verb_spec::{Object, VerbSpec};
use tokio::sync::watch;

/// Receives a call's progress messages. Only the latest is kept.
pub(crate) type ProgressSender = watch::Sender<String>;

/// The MCP client that makes a call.
#[derive(Default)]
pub struct Client {
    /// The name and the version that it gives itself.
    pub name: String,
    pub limit: ResultLimit,
}

/// The verbs of one run.
pub trait Verbs: Send + Sync + 'static {
    fn list(&self) -> impl Future<Output = Result<Vec<VerbSpec>, String>> + Send;

    /// Checks that `token` is a valid token, from `agsh identity`, of the agent that the run was started as.
    fn verify_token(&self, _token: &str) -> impl Future<Output = Result<(), String>> + Send {
        async { Err("this run has no agent identity".into()) }
    }

    /// Returns a receiver that is notified of each later change to the list of verbs.
    fn changes(&self) -> watch::Receiver<()>;

    /// Calls `verb`, which need not be in the list. The future is dropped if the client cancels.
    fn call(
        &self,
        verb: String,
        arguments: Object,
        client: Client,
        progress: Option<ProgressSender>,
    ) -> impl Future<Output = Outcome> + Send;
}
