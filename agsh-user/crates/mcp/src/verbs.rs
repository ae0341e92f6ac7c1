//! The interface through which the MCP server lists and calls a run's verbs.

use agsh_api::agent_socket::Outcome;
use agsh_api::result_limit::ResultLimit;
use agsh_api::verb_spec::{Object, VerbSpec};
use tokio::sync::watch;

/// Takes the latest word on a call's progress.
pub(crate) type ProgressSender = watch::Sender<String>;

/// The verbs of one run.
pub trait Verbs: Send + Sync + 'static {
    fn list(&self) -> impl Future<Output = Result<Vec<VerbSpec>, String>> + Send;

    /// Whether `token`, which `agsh identity` may have issued, is one of the agent that the run was started as.
    fn verify_token(&self, _token: &str) -> impl Future<Output = Result<(), String>> + Send {
        async { Err("this run has no agent identity".into()) }
    }

    /// Is marked whenever the list changes from now on.
    fn changes(&self) -> watch::Receiver<()>;

    /// Gets every call, whether or not `verb` is listed. The future is dropped if the client cancels.
    fn call(
        &self,
        verb: String,
        arguments: Object,
        limit: ResultLimit,
        progress: Option<ProgressSender>,
    ) -> impl Future<Output = Outcome> + Send;
}
