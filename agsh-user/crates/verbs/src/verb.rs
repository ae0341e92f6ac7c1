//! What a verb declares, and its entry in the registry.

use std::time::Duration;

use agsh_api::verb_spec::{Media, Object, VerbSpec};
use futures_util::future::BoxFuture;
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::answer::{Answer, Hint};
use crate::context::{Call, Context, Entry, Prepared, SessionChange};
use crate::failure::Failure;
use crate::json::object;
use crate::{fan_out, schema};

/// What a verb does to the world, which decides its MCP annotations.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
    Reads,
    /// Changes nothing, but reads from beyond this machine.
    Fetches,
    /// Destroys nothing, and a second call changes nothing more.
    Ensures,
    /// Destroys nothing, and each call adds something.
    Adds,
    /// May destroy something, and a second call changes nothing more.
    Overwrites,
    /// May destroy something with each call.
    Alters,
    /// The same, and may reach beyond this machine.
    Anything,
}

/// A verb's arguments. Doc comments do not reach the schemas, so `DESCRIPTION` says all that a model must know.
pub(crate) trait Verb: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &str;
    const DESCRIPTION: &str;
    const EFFECT: Effect;
    /// Fields of the arguments and the result that the log keeps as they are. Of other text it keeps a hash.
    const LOGGED: &[&str] = &[];
    /// The field of the result that is its list, for pipelines and handles.
    const LIST: Option<&str> = None;
    /// The argument that names one item. Given a list's handle there, a read-only verb fans out.
    const ITEM: &str = "path";
    /// It is taken even from a run that is at its limit of memory or processes, which it may help to leave.
    const ALLOWED_AT_LIMIT: bool = false;
    /// It ends its own work when [`Call::time_left`] is up, and gets a moment more to say how far that got.
    const HANDLES_DEADLINE: bool = false;
    /// It has a [`Self::restore`], so retention keeps some of its results while their run is live.
    const RESTORES: Option<SessionChange> = None;
    /// It has a [`Self::media`].
    const GIVES_MEDIA: bool = false;
    /// A struct.
    type Output: Serialize + JsonSchema;

    /// The path or program that the call is about, for the log.
    fn target(&self, _context: &Context) -> String {
        String::new()
    }

    /// How long the call needs, if its arguments say. `limits.call_timeout` caps it.
    fn timeout(&self) -> Option<Duration> {
        None
    }

    /// The future is dropped if the call is cancelled or runs out of time.
    fn call(self, call: &Call) -> impl Future<Output = Result<Self::Output, Failure>> + Send;

    /// Calls that often come next, of which the caller sees those that the run holds. `handle` is the list's.
    fn suggest(_output: &Self::Output, _handle: &str) -> Vec<Hint> {
        Vec::new()
    }

    /// Takes out of a result what the client should get as an image or a sound.
    fn media(_output: &mut Self::Output) -> Option<Media> {
        None
    }

    /// After a restart of the broker, gets the target and what the log kept of each of this verb's results, in order.
    fn restore(_context: &Context, _target: &str, _result: &Value) {}
}

impl Entry {
    /// Validates `arguments` and prepares the call. If the verb's item argument is a handle, the call fans out over
    /// that list.
    pub fn prepare(&'static self, context: &Context, arguments: &Object) -> Result<Prepared, Failure> {
        match fan_out::prepare(self, context, arguments) {
            Some(fanned_out) => fanned_out,
            None => self.prepare_single(context, arguments),
        }
    }
}

pub(crate) fn entry<V: Verb>() -> Entry {
    use Effect::{Alters, Anything, Ensures, Fetches, Overwrites, Reads};
    let mut output_schema = schema::of_output::<V::Output>();
    if V::LIST.is_some() {
        output_schema["properties"]["handle"] = json!({ "type": "string" });
        output_schema["properties"]["suggested_next"] = json!({ "type": "array" });
    }
    let spec = VerbSpec {
        name: V::NAME.into(),
        description: V::DESCRIPTION.into(),
        input_schema: schema::of_input::<V>(),
        output_schema,
        read_only: matches!(V::EFFECT, Reads | Fetches),
        destructive: matches!(V::EFFECT, Overwrites | Alters | Anything),
        idempotent: matches!(V::EFFECT, Reads | Fetches | Ensures | Overwrites),
        open_world: matches!(V::EFFECT, Fetches | Anything),
        gives_media: V::GIVES_MEDIA,
    };
    Entry {
        spec,
        logged: V::LOGGED,
        list: V::LIST,
        item: V::ITEM,
        at_the_limit: V::ALLOWED_AT_LIMIT,
        restore: if V::RESTORES.is_some() { Some(V::restore) } else { None },
        setting: V::RESTORES,
        parse: prepare::<V>,
    }
}

fn prepare<V: Verb>(context: &Context, arguments: &Object) -> Result<Prepared, serde_json::Error> {
    // Some models fill every optional argument with null.
    let given = arguments.iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| (name.as_str(), value));
    let verb = V::deserialize(serde::de::value::MapDeserializer::new(given))?;
    let target = verb.target(context);
    let timeout = verb.timeout();
    let work = move |call: Call| -> BoxFuture<'static, _> {
        Box::pin(async move {
            let mut output = verb.call(&call).await?;
            let media = if call.is_step { None } else { V::media(&mut output) };
            Ok(Answer { hints: V::suggest(&output, &call.handle()), fields: object(output), list: V::LIST, media })
        })
    };
    Ok(Prepared { target, timeout, winds_up: V::HANDLES_DEADLINE, work: Box::new(work) })
}
