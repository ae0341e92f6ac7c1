//! The protocol between `agsh mcp` and the broker on the agent socket. MCP itself ends in `agsh mcp`, so a client's
//! session survives a restart of the services.

use std::time::Duration;

use agsh_base::text;
use agsh_sys::wire::count;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::result_limit::ResultLimit;
use crate::verb_spec::{Media, Object};

/// The interval at which the broker sends progress during a call, to show that it is alive.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);

/// The most concurrent calls of one run. Further calls wait in FIFO order.
pub const MAX_CALLS_AT_ONCE: usize = 64;

/// The progress message of a call that is waiting because of [`MAX_CALLS_AT_ONCE`].
pub const QUEUED: &str = "Waiting for one of the run's other calls to end.";

/// The error in the [`Greeting`] when a run has reached its connection limit. The caller should retry.
pub const BUSY: &str = "the run has too many connections to the agent door";

/// The prefix of the error that a client gets when the broker's heartbeats stop.
pub const SILENT_ERROR: &str = "agsh's services have been silent";

/// Only a call may be larger than this. The broker does not read a larger request until it has a call slot and memory
/// for it.
pub const SMALL_REQUEST_BYTES: usize = 16 << 10;

/// The most JSON values in one call's arguments, counting keys, lists and objects.
const MAX_ARGUMENT_VALUES: usize = 1 << 16;

/// The most values in a whole request: the arguments and the fields around them.
pub const MAX_REQUEST_VALUES: usize = MAX_ARGUMENT_VALUES + 12;

/// The broker's first message on a connection: `Ok`, or why the caller is refused.
pub type Greeting = Result<(), String>;

/// A request to the broker. A connection carries one at a time, and closing the connection cancels a call.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered with a list of [`VerbSpec`](crate::verb_spec::VerbSpec).
    List,
    /// Answered with the names of the run's verbs, as soon as they differ from `known`.
    Watch { known: Option<Vec<String>> },
    /// Answered with the messages of the denials since the last such request.
    Denials,
    /// Checks a token. Answered with `Ok` if it belongs to the run's agent identity, and otherwise with the reason.
    Vouch { token: String },
    /// Answered with a [`Reply::Progress`] every [`HEARTBEAT_INTERVAL`], and finally with a [`Reply::Done`]. If
    /// `progress` is set, the verb's own progress messages are sent too.
    Call {
        verb: String,
        arguments: Object,
        progress: bool,
        #[serde(default)]
        result_limit: ResultLimit,
        /// The name and the version that the MCP client gives itself.
        #[serde(default)]
        client: String,
    },
}

/// Checks the limit on the number of values in advance. The broker would close the connection without giving a reason.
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
    /// The result as self-contained text, since some clients show the model nothing else. `None` means `structured` as
    /// JSON.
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
