//! Why a server gave no result.

use agsh_egress::Fault;
use agsh_policy::Decision;

pub enum ToolError {
    /// The run may not reach the remote server.
    Denied(Box<Decision>),
    /// The server has answered with a JSON-RPC error, which has this message.
    Answered(String),
    /// The session is unusable. `cause` is in agsh's words, and `detail` in the server's.
    Broken { cause: String, detail: String },
    /// The remote server has forgotten the session, and so has not acted on the message.
    Expired,
}

impl ToolError {
    pub(crate) fn broken(cause: impl std::fmt::Display) -> Self {
        Self::Broken { cause: cause.to_string(), detail: String::new() }
    }

    /// Says what went wrong, with none of the server's own words.
    pub fn cause(&self) -> &str {
        match self {
            Self::Denied(decision) => &decision.message,
            Self::Answered(_) => "it answered with an error",
            Self::Broken { cause, .. } => cause,
            Self::Expired => "it has ended the session",
        }
    }

    pub fn detail(&self) -> &str {
        match self {
            Self::Answered(detail) | Self::Broken { detail, .. } => detail,
            Self::Denied(_) | Self::Expired => "",
        }
    }
}

impl From<Fault> for ToolError {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Denied(decision) => Self::Denied(decision),
            other => Self::broken(other.message()),
        }
    }
}

impl From<agsh_base::error::Error> for ToolError {
    fn from(error: agsh_base::error::Error) -> Self {
        Self::broken(error)
    }
}
