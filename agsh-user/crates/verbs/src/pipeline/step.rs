//! Parses a pipeline's steps from the JSON that the model wrote.

use std::collections::BTreeMap;
use std::sync::Arc;

use agsh_api::verb_spec::Object;
use agsh_policy::split_tool_verb;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::context::{Context, Entry};
use crate::failure::Failure;
use crate::fan_out::MAX_PARALLEL;
use crate::pipeline::field::select;
use crate::pipeline::filter::Filter;
use crate::{json, schema};

pub(crate) enum Step {
    Call(Invocation),
    Filter(Filter),
    ForEach { invocation: Invocation, parallel: usize },
    Jq(String),
}

pub(crate) struct Invocation {
    pub entry: Arc<Entry>,
    pub arguments: Object,
    /// Maps each bound argument to the input field that supplies its value.
    pub bindings: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`bind` must be a name, a list of names, or an object of an argument and its field")]
enum Bind {
    One(String),
    Several(Vec<String>),
    Renamed(BTreeMap<String, String>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CallArgs {
    #[serde(default)]
    args: Object,
    bind: Option<Bind>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ForEachArgs {
    subtool: String,
    #[serde(default)]
    args: Object,
    bind: Option<Bind>,
    parallel: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct JqArgs {
    #[serde(alias = "filter", alias = "expr", alias = "expression")]
    jq: String,
}

fn subtool(step: &Value) -> &Value {
    step.get("subtool").unwrap_or(&step["args"]["subtool"])
}

/// Returns the verb that a step names, before the step is parsed.
pub(crate) fn verb_of(step: &Value) -> Option<&str> {
    if step["tool"] == "for_each" { subtool(step) } else { &step["tool"] }.as_str()
}

/// Returns a step's name for messages and the log. It contains only known names, never text from the model.
pub(crate) fn label(context: &Context, step: &Value) -> String {
    let verb = |name: &Value| {
        name.as_str().and_then(|name| context.find_verb(name)).map_or("?".into(), |entry| entry.spec.name.clone())
    };
    match step["tool"].as_str() {
        Some("for_each") => format!("for_each {}", verb(subtool(step))),
        Some(tool @ ("filter" | "jq")) => tool.into(),
        None if step.is_string() || step.get("jq").is_some() => "jq".into(),
        _ => verb(&step["tool"]),
    }
}

fn parse<T: DeserializeOwned>(fields: Object) -> Result<T, Failure> {
    serde_json::from_value(fields.into())
        .map_err(|error| Failure::Quoting { message: "it is not well formed".into(), detail: error.to_string() })
}

/// Merges `args` into `fields`, because models put a built-in step's settings inside `args` about as often as next to
/// it. If `fields` already has the setting `key`, `args` is left alone, since it then holds the subtool's arguments.
fn flatten_args(mut fields: Object, key: Option<&str>) -> Object {
    if key.is_none_or(|key| !fields.contains_key(key))
        && let Some(Value::Object(inner)) = fields.remove("args")
    {
        fields.extend(inner);
    }
    fields
}

impl Step {
    pub(crate) fn read(context: &Context, definition: &Value) -> Result<Self, Failure> {
        if let Some(filter) = definition.as_str() {
            return Ok(Self::Jq(filter.into()));
        }
        let mut fields = definition.as_object().cloned().unwrap_or_default();
        fields.retain(|_, value| !value.is_null());
        let tool = fields.remove("tool");
        let tool = match tool.as_ref().and_then(Value::as_str) {
            None if fields.contains_key("jq") => Some("jq"),
            tool => tool,
        };
        match tool {
            None => Err(Failure::Error("a step is an object with a `tool`, or a string of jq".into())),
            Some("jq") => Ok(Self::Jq(parse::<JqArgs>(flatten_args(fields, None))?.jq)),
            Some("filter") => Filter::new(parse(flatten_args(fields, None))?).map(Self::Filter),
            Some("for_each") => {
                let ForEachArgs { subtool, args, bind, parallel } = parse(flatten_args(fields, Some("subtool")))?;
                let parallel = parallel.unwrap_or(MAX_PARALLEL);
                if !(1..=MAX_PARALLEL).contains(&parallel) {
                    return Err(Failure::Error(format!("`parallel` must be from 1 to {MAX_PARALLEL}")));
                }
                let mut invocation = Invocation::new(context, &subtool, args, bind)?;
                if invocation.bindings.is_empty() && invocation.is_tool() {
                    return Err(Failure::Error("`bind` must say which argument each item gives".into()));
                }
                if invocation.bindings.is_empty() {
                    invocation.bindings.insert(invocation.entry.item.into(), invocation.entry.item.into());
                }
                Ok(Self::ForEach { invocation, parallel })
            }
            Some(verb) => {
                let CallArgs { args, bind } = parse(fields)?;
                Invocation::new(context, verb, args, bind).map(Self::Call)
            }
        }
    }
}

impl Invocation {
    fn new(context: &Context, verb: &str, mut arguments: Object, bind: Option<Bind>) -> Result<Self, Failure> {
        let entry = context.authorize(verb).map_err(Failure::Denied)?;
        if verb == "pipeline" {
            return Err(Failure::Error("a pipeline cannot hold another; put its steps in this one".into()));
        }
        arguments.retain(|_, value| !value.is_null());
        let same = |name: String| (name.clone(), name);
        let mut bindings: BTreeMap<_, _> = match bind {
            None => BTreeMap::new(),
            Some(Bind::One(name)) => [same(name)].into(),
            Some(Bind::Several(names)) => names.into_iter().map(same).collect(),
            Some(Bind::Renamed(pairs)) => pairs,
        };
        // Bind each required argument that is missing to the input field of the same name.
        for name in schema::required(&entry.spec.input_schema).filter(|name| !arguments.contains_key(*name)) {
            bindings.entry(name.into()).or_insert_with(|| name.into());
        }
        Ok(Self { entry, arguments, bindings })
    }

    pub(crate) fn name(&self) -> &str {
        &self.entry.spec.name
    }

    /// Whether the verb is a server's tool, whose result has no known type.
    pub(crate) fn is_tool(&self) -> bool {
        split_tool_verb(self.name()).is_some()
    }

    /// Returns whether this step is `get_result`, whose output in a pipeline is the fetched value itself.
    pub(crate) fn is_get_result(&self) -> bool {
        self.name() == "get_result"
    }

    /// Returns the bound arguments, with their values from `input`. An input that is not an object is used whole.
    pub(crate) fn bind(&self, input: &Value) -> Result<Object, Failure> {
        let bind = |(argument, field): (&String, &String)| {
            let value = select(input, field);
            let value = value.filter(|value| !value.is_null()).ok_or_else(|| Failure::Quoting {
                message: format!("{} takes `{argument}` from a field that is missing", self.name()),
                detail: format!("there is no `{field}`; what it got has {}", json::describe_shape(input)),
            })?;
            Ok((argument.clone(), value.clone()))
        };
        self.bindings.iter().map(bind).collect()
    }
}
