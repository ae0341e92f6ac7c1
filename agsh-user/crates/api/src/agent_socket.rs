//! What `agsh mcp` and the broker exchange on the agent socket. `agsh mcp` speaks MCP to its client and this
//! to the broker, so a client's session outlasts a restart of the services.

use std::time::Duration;

use agsh_base::text;
use agsh_sys::wire::count;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::result_limit::ResultLimit;
use crate::verb_spec::{Media, Object};

pub const HEARTBEAT: Duration = Duration::from_secs(2);

/// Of one run. Further calls wait, in the order in which they came.
pub const MAX_CALLS_AT_ONCE: usize = 64;

/// The progress of a call that does.
pub const QUEUED: &str = "Waiting for one of the run's other calls to end.";

/// The greeting for a run that has all the connections that it may. The caller tries again.
pub const BUSY: &str = "the run has too many connections to the agent door";

/// How the error begins that a client gets when the broker has stopped showing that it is alive.
pub const SILENT_ERROR: &str = "agsh's services have been silent";

/// A longer request can only be a call. It is not read until it has a slot, and room in the broker's memory.
pub const SMALL_REQUEST_BYTES: usize = 16 << 10;

/// In the arguments of one call, with keys, lists and objects.
const MAX_ARGUMENT_VALUES: usize = 1 << 16;

/// With what a call has around its arguments.
pub const MAX_REQUEST_VALUES: usize = MAX_ARGUMENT_VALUES + 10;

/// The broker's first message on a connection: nothing, or why the caller is turned away.
pub type Greeting = Result<(), String>;

/// A connection carries one request at a time. Closing it cancels a call.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered with a list of [`VerbSpec`].
    List,
    /// Answered with the names of the run's verbs, once they are not the `known` ones.
    Watch { known: Option<Vec<String>> },
    /// Answered with nothing if this is a token of the run's agent identity, and otherwise with why not.
    Vouch { token: String },
    /// Answered with a [`Reply::Done`], and before that with a [`Reply::Progress`] at each [`HEARTBEAT`]. With
    /// `progress`, the verb's own news comes that way too.
    Call {
        verb: String,
        arguments: Object,
        progress: bool,
        #[serde(default)]
        result_limit: ResultLimit,
    },
}

/// Says in words what the broker would hang up on.
pub fn check_arguments(arguments: &Object) -> Result<(), String> {
    count::at_most(MAX_ARGUMENT_VALUES, arguments).map_err(|why| format!("the arguments are {why}"))
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Progress(String),
    Done(Outcome),
}

/// The answer to a call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub is_error: bool,
    /// Stands alone, since some clients show a model nothing else. `None` stands for `structured` as JSON.
    pub text: Option<String>,
    /// An object, or null if there is no structured part.
    pub structured: Value,
    pub media: Option<Media>,
}

impl Outcome {
    pub fn error(message: impl AsRef<str>) -> Self {
        let message = text::clip(message.as_ref());
        let structured = serde_json::json!({ "message": message });
        Self { is_error: true, text: Some(message), structured, media: None }
    }
}
