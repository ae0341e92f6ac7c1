//! The error type of verbs.

use agsh_api::verb_spec::Object;
use agsh_base::text;

use crate::json::object;
use crate::refusal::Refusal;

/// Why a call returned no result.
#[derive(Debug)]
pub enum Failure {
    Denied(Box<Refusal>),
    Error(String),
    /// An error whose `detail` may quote a user's content. The client gets both parts, and the log only `message`.
    Quoting {
        message: String,
        detail: String,
    },
}

impl Failure {
    /// Returns the structured part of the error reply. Its `message` is complete without the other fields.
    pub fn to_object(&self) -> Object {
        let message = match self {
            Self::Denied(refusal) => return object(refusal),
            Self::Error(message) => message.clone(),
            Self::Quoting { message, detail } => format!("{message}: {detail}"),
        };
        Object::from_iter([("message".into(), text::clip(&message).into())])
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Denied(Box::new(refusal))
    }
}
