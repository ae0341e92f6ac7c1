//! Why a call gave no result.

use agsh_api::verb_spec::Object;
use agsh_base::text;

use crate::json::object;
use crate::refusal::Refusal;

/// Why a call gave no result.
#[derive(Debug)]
pub enum Failure {
    Denied(Box<Refusal>),
    Error(String),
    /// An error whose `detail` may quote content. The caller gets both parts, and the log only the first.
    Quoting {
        message: String,
        detail: String,
    },
}

impl Failure {
    /// The structured part of the reply. Its `message` stands alone.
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
