//! The verbs. Each turns typed arguments into a job for the run's worker, and shapes what comes back.

mod authority;
mod call;
mod children;
mod context;
mod fan_out;
mod files;
mod history;
mod http;
mod jobs;
mod messages;
mod pipeline;
mod processes;
mod refusal;
mod results;
mod schema;
mod session;
mod sockets;
mod verb;
mod wait;

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::authority::Authority;
pub use self::call::{Call, Progress, Steps};
pub use self::children::Children;
pub use self::context::{ANY_ORIGIN, Context, Observation, Services, Witness};
pub use self::messages::Post;
pub use self::pipeline::jq;
pub use self::refusal::{MAX_REASON_BYTES, Refusal};
pub use self::results::{ResultLimit, enrich};
pub use self::verb::{Answer, Entry, Media, Prepared};
use self::verb::{Effect, Hint, Verb, entry};

/// Every verb, in the order in which they are listed.
pub static ALL: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    let mut all = files::entries();
    all.extend(processes::entries());
    all.extend(jobs::entries());
    all.extend(http::entries());
    all.extend(sockets::entries());
    all.extend(session::entries());
    all.extend(history::entries());
    all.extend(pipeline::entries());
    all.extend(results::entries());
    all.extend(messages::entries());
    all.extend(authority::entries());
    all
});

pub fn find(name: &str) -> Option<&'static Entry> {
    ALL.iter().find(|entry| entry.spec.name == name)
}

pub type Object = Map<String, Value>;

/// A verb, as it is offered to a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "MCP's four hints are independent of one another")]
pub struct VerbSpec {
    pub name: String,
    pub description: String,
    pub input_schema: Object,
    pub output_schema: Object,
    pub read_only: bool,
    pub destructive: bool,
    pub idempotent: bool,
    pub open_world: bool,
    /// Its result may be an image or a sound.
    #[serde(default)]
    pub gives_media: bool,
}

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
        Object::from_iter([("message".into(), crate::text::clip(&message).into())])
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Denied(Box::new(refusal))
    }
}

/// The fields of a struct, which always can be written as JSON.
fn object(value: impl Serialize) -> Object {
    match serde_json::to_value(value) {
        Ok(Value::Object(fields)) => fields,
        _ => Object::new(),
    }
}

/// For `skip_serializing_if`, so that a result says only what is news.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_schemas_together_are_small() {
        let size = |schema: &Object| Value::from(schema.clone()).to_string().len();
        let sizes: Vec<_> = ALL
            .iter()
            .map(|Entry { spec, .. }| (&spec.name, size(&spec.input_schema) + size(&spec.output_schema)))
            .collect();
        assert!(sizes.iter().map(|(_, size)| size).sum::<usize>() < 20_000, "{sizes:?}");
    }

    #[test]
    fn a_manifest_can_give_each_verb_and_no_name_is_taken_twice() {
        for entry in ALL.iter() {
            let name = &entry.spec.name;
            assert!(crate::policy::verbs::names().any(|known| known == name), "{name}");
            assert!(std::ptr::eq(find(name).unwrap(), entry), "{name}");
        }
    }
}
