//! The verbs. Each turns typed arguments into a job for the run's worker, and shapes what comes back.

mod context;
mod files;
mod processes;
mod refusal;
mod session;

use std::pin::Pin;
use std::sync::LazyLock;

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

pub use self::context::{Context, Observation, Witness};
pub use self::refusal::Refusal;
pub use self::session::SET_CWD;

/// A verb, as it is offered to a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "MCP's four hints are independent of one another")]
pub struct VerbSpec {
    pub name: String,
    pub title: String,
    pub description: String,
    pub input_schema: Map<String, Value>,
    pub output_schema: Map<String, Value>,
    pub read_only: bool,
    pub destructive: bool,
    pub idempotent: bool,
    pub open_world: bool,
}

/// Why a call gave no result.
#[derive(Debug)]
pub enum Failure {
    Denied(Box<Refusal>),
    Error(String),
}

/// What a verb does to the world, which decides its MCP annotations.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    Reads,
    ChangesSession,
    Overwrites,
    Anything,
}

trait Verb: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &str;
    const TITLE: &str;
    const DESCRIPTION: &str;
    const EFFECT: Effect;
    type Output: Serialize + JsonSchema;

    /// The path or program that the call is about, for the log.
    fn target(&self, _context: &Context) -> String {
        String::new()
    }

    fn call(self, context: &Context) -> impl Future<Output = Result<Self::Output, Failure>> + Send;
}

/// A call whose arguments are valid, and which has done nothing yet.
pub struct Prepared<'a> {
    pub target: String,
    pub work: Pin<Box<dyn Future<Output = Result<Value, Failure>> + Send + 'a>>,
}

pub struct Entry {
    pub spec: VerbSpec,
    pub prepare: for<'a> fn(&'a Context, &Map<String, Value>) -> Result<Prepared<'a>, Failure>,
}

pub static ALL: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    vec![
        entry::<files::ReadFile>(),
        entry::<files::WriteFile>(),
        entry::<files::ListDir>(),
        entry::<processes::ExecCommand>(),
        entry::<session::GetCapabilities>(),
        entry::<session::GetSession>(),
        entry::<session::SetCwd>(),
    ]
});

fn entry<V: Verb>() -> Entry {
    let mut output_schema = schema::<V::Output>();
    // Some clients check a failed call's structured part against this schema too.
    let required = output_schema.remove("required").unwrap_or_else(|| json!([]));
    output_schema.insert("anyOf".into(), json!([{ "required": required }, { "required": ["message"] }]));
    let mut input_schema = schema::<V>();
    input_schema.entry("properties").or_insert_with(|| json!({}));
    let spec = VerbSpec {
        name: V::NAME.into(),
        title: V::TITLE.into(),
        description: V::DESCRIPTION.into(),
        input_schema,
        output_schema,
        read_only: V::EFFECT == Effect::Reads,
        destructive: matches!(V::EFFECT, Effect::Overwrites | Effect::Anything),
        idempotent: V::EFFECT != Effect::Anything,
        open_world: V::EFFECT == Effect::Anything,
    };
    Entry { spec, prepare: prepare::<V> }
}

fn schema<T: JsonSchema>() -> Map<String, Value> {
    let settings = SchemaSettings::draft2020_12().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let mut schema = settings.into_generator().into_root_schema_for::<T>();
    // Validators warn of formats such as "uint64", which JSON Schema does not define.
    let mut drop_formats =
        schemars::transform::RecursiveTransform(|part: &mut schemars::Schema| drop(part.remove("format")));
    schemars::transform::Transform::transform(&mut drop_formats, &mut schema);
    schema.remove("title");
    std::mem::take(schema.ensure_object())
}

fn prepare<'a, V: Verb>(context: &'a Context, arguments: &Map<String, Value>) -> Result<Prepared<'a>, Failure> {
    let verb = V::deserialize(arguments)
        .map_err(|error| Failure::Error(format!("invalid arguments for {}: {error}", V::NAME)))?;
    let target = verb.target(context);
    let work = async move {
        serde_json::to_value(verb.call(context).await?).map_err(|error| Failure::Error(error.to_string()))
    };
    Ok(Prepared { target, work: Box::pin(work) })
}
