//! The trait that each verb implements, and its conversion to a registry entry.

use std::time::Duration;

use agsh_api::verb_spec::{Media, Object, VerbSpec};
use futures_util::future::BoxFuture;
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::answer::{Answer, Hint};
use crate::context::{Call, ChangeLabel, Context, Entry, Prepared, SessionChange};
use crate::failure::Failure;
use crate::json::object;
use crate::{fan_out, schema};

/// A verb's side effects, which determine its MCP annotations.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
    /// Read-only and local.
    Reads,
    /// Read-only, but reaches other machines.
    Fetches,
    /// Not destructive, and idempotent.
    Ensures,
    /// Not destructive, and not idempotent.
    Adds,
    /// Possibly destructive, and idempotent.
    Overwrites,
    /// Possibly destructive, and not idempotent.
    Alters,
    /// Possibly destructive, not idempotent, and may reach other machines.
    Anything,
}

/// A verb, implemented on the struct of its arguments. Doc comments are stripped from the schemas, so `DESCRIPTION`
/// must say everything that a model needs to know.
pub(crate) trait Verb: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &str;
    const DESCRIPTION: &str;
    const EFFECT: Effect;
    /// The fields of the arguments and the result that are logged verbatim. Other strings are logged as hashes.
    const LOGGED: &[&str] = &[];
    /// The field that holds the result's list, which pipelines and handles operate on.
    const LIST: Option<&str> = None;
    /// The argument that names a single item. If it is given a list's handle, a read-only verb fans out over the list.
    const ITEM: &str = "path";
    /// Whether the verb is allowed while the run is at its memory or process limit. Such a verb may help the run get
    /// back under it.
    const ALLOWED_AT_LIMIT: bool = false;
    /// Whether the verb stops by itself when [`Call::time_left`] reaches zero. If so, it gets extra time to return a
    /// partial result.
    const HANDLES_DEADLINE: bool = false;
    /// Set if the verb implements [`Self::restore`]. Log retention then keeps the results that it needs while the run
    /// is live.
    const RESTORES: Option<SessionChange> = None;
    /// Whether a call does nothing but read one path. Its start is then committed to the log together with its end.
    const ONLY_READS: bool = false;
    /// Whether the verb implements [`Self::media`].
    const GIVES_MEDIA: bool = false;
    /// The verb's result, which must serialize to a JSON object.
    type Output: Serialize + JsonSchema;

    /// Returns the path, program or other object that the call acts on, for the log.
    fn target(&self, _context: &Context) -> String {
        String::new()
    }

    /// Returns `Some` if the call may change files. The recorder of changes then takes a checkpoint before and after
    /// it.
    fn describe_change(&self, _context: &Context) -> Option<ChangeLabel> {
        None
    }

    /// Returns the call's timeout, if its arguments determine one. `limits.call_timeout` caps it.
    fn timeout(&self) -> Option<Duration> {
        None
    }

    /// Executes the call. The future is dropped if the call is cancelled or times out.
    fn call(self, call: &Call) -> impl Future<Output = Result<Self::Output, Failure>> + Send;

    /// Suggests likely next calls. The client sees only those whose verbs the run holds. `handle` refers to this
    /// result's list.
    fn suggest(_output: &Self::Output, _handle: &str) -> Vec<Hint> {
        Vec::new()
    }

    /// Removes from the result any content that the client should receive as an image or audio.
    fn media(_output: &mut Self::Output) -> Option<Media> {
        None
    }

    /// Rebuilds session state after a restart of the broker. It is called with the target and the logged result of each
    /// of this verb's calls, in order.
    fn restore(_context: &Context, _target: &str, _result: &Value) {}
}

impl Entry {
    /// Validates `arguments` and prepares the call. If the verb's item argument is a handle, the call fans out over
    /// that list.
    pub fn prepare(&self, context: &Context, arguments: &Object) -> Result<Prepared, Failure> {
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
        allowed_at_limit: V::ALLOWED_AT_LIMIT,
        restore: if V::RESTORES.is_some() { Some(V::restore) } else { None },
        setting: V::RESTORES,
        parse: prepare::<V>,
    }
}

fn prepare<V: Verb>(entry: &Entry, context: &Context, arguments: &Object) -> Result<Prepared, Failure> {
    // Ignore null arguments, because some models pass null for every optional one.
    let given = arguments.iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| (name.as_str(), value));
    let verb = V::deserialize(serde::de::value::MapDeserializer::new(given)).map_err(|error: serde_json::Error| {
        // serde does not say which argument has the wrong type.
        let mistyped_argument = schema::mistyped_argument(&entry.spec.input_schema, arguments);
        let place = mistyped_argument.map(|name| format!(", in `{name}`")).unwrap_or_default();
        Failure::Quoting { message: format!("invalid arguments for {}{place}", V::NAME), detail: error.to_string() }
    })?;
    let target = verb.target(context);
    let change = verb.describe_change(context);
    let timeout = verb.timeout();
    let work = move |call: Call| -> BoxFuture<'static, _> {
        Box::pin(async move {
            let mut output = verb.call(&call).await?;
            let media = if call.is_step { None } else { V::media(&mut output) };
            Ok(Answer {
                hints: V::suggest(&output, &call.handle()),
                fields: object(output),
                list: V::LIST.map(Into::into),
                is_text: false,
                media,
            })
        })
    };
    Ok(Prepared {
        target,
        timeout,
        handles_deadline: V::HANDLES_DEADLINE,
        only_reads: V::ONLY_READS,
        change,
        work: Box::new(work),
    })
}
