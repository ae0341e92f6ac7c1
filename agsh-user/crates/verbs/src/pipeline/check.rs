//! Type-checks a pipeline before it runs: each step must accept the output of the previous one. The verbs' JSON Schemas
//! serve as the types.

use serde_json::{Value, json};

use crate::context::Context;
use crate::failure::Failure;
use crate::pipeline::field::WHOLE;
use crate::pipeline::step::{Invocation, Step};
use crate::schema;

/// The type of a step's output.
pub(crate) struct Shape {
    /// The output's JSON Schema. Null if it is unknown until the step has run, as for jq.
    schema: Value,
    /// The name of the field that holds the output's list, if it has one.
    list: Option<&'static str>,
}

impl Shape {
    const UNKNOWN: Self = Self { schema: Value::Null, list: None };

    fn list_of(item: &Value) -> Self {
        Self { schema: json!({ "type": "array", "items": item }), list: None }
    }

    fn item(&self) -> Result<&Value, Failure> {
        let list = self.list.map_or(&self.schema, |list| &self.schema["properties"][list]);
        if !list.is_null() && list["type"] != "array" {
            let has = names(&self.schema);
            return Err(Failure::Error(format!(
                "it takes a list, and the step before gives one object, with the fields {has}"
            )));
        }
        Ok(&list["items"])
    }
}

fn names(schema: &Value) -> String {
    let fields = schema["properties"].as_object().into_iter().flatten();
    fields.map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ")
}

/// Returns the schema of the field `name`. `object` is the schema of the previous step's output, or of one of its
/// items.
fn field<'a>(object: &'a Value, name: &str) -> Result<&'a Value, Failure> {
    if name == WHOLE {
        return Ok(object);
    }
    match object.get("properties") {
        None => Ok(&Value::Null),
        Some(fields) => fields.get(name).ok_or_else(|| {
            Failure::Error(format!(
                "what the step before gives has no field `{name}`; its fields are {}",
                names(object)
            ))
        }),
    }
}

/// Checks `step`, and returns the type of its output. `input` is `None` for the first step.
pub(crate) fn step(context: &Context, step: &mut Step, input: Option<&Shape>) -> Result<Shape, Failure> {
    let no_input =
        || Failure::Error("it works on what the step before gives, and there is none; begin with a tool".into());
    match step {
        Step::Call(invocation) => {
            arguments(context, invocation)?;
            match (input, invocation.bindings.keys().next()) {
                (_, None) => {}
                (None, Some(name)) => return Err(Failure::Error(format!("it needs `{name}` in its `args`"))),
                (Some(input), Some(_)) => {
                    bindings(invocation, &input.schema).map_err(|failure| match (failure, input.item()) {
                        (Failure::Error(cause), Ok(item)) => Failure::Error(format!(
                            "{cause}. To call it for each item of that list, with the fields {}, use for_each",
                            names(item)
                        )),
                        (failure, _) => failure,
                    })?;
                }
            }
            Ok(if invocation.is_get_result() || invocation.is_tool() {
                Shape::UNKNOWN
            } else {
                Shape { schema: output(invocation), list: invocation.entry.list }
            })
        }
        Step::Filter(filter) => {
            let item = input.ok_or_else(no_input)?.item()?;
            filter.is_typed = !field(item, &filter.field)?.is_null();
            Ok(Shape::list_of(item))
        }
        Step::ForEach { invocation, .. } => {
            arguments(context, invocation)?;
            bindings(invocation, input.ok_or_else(no_input)?.item()?)?;
            if invocation.is_tool() {
                return Ok(Shape::list_of(&Value::Null));
            }
            let mut item = output(invocation);
            item["properties"]["error"] = json!({ "type": "object" });
            Ok(Shape::list_of(&item))
        }
        Step::Jq(filter) => {
            let input = &input.ok_or_else(no_input)?.schema;
            match leading_field(filter) {
                Some(name) if input["type"] == "array" => Err(Failure::Error(format!(
                    "it reads `.{name}`, and the step before gives an array; use .[] or map() on its items, \
                     whose fields are {}",
                    names(&input["items"])
                ))),
                Some(name) => field(input, name).map(|_| Shape::UNKNOWN),
                None => Ok(Shape::UNKNOWN),
            }
        }
    }
}

/// Returns the verb's output schema, without the fields that are added only to results for a model.
fn output(invocation: &Invocation) -> Value {
    let mut schema = Value::from(invocation.entry.spec.output_schema.clone());
    if let Some(fields) = schema["properties"].as_object_mut()
        && invocation.entry.list.is_some()
    {
        fields.retain(|name, _| !["handle", "suggested_next"].contains(&name.as_str()));
    }
    schema
}

/// Checks the literal arguments, and the names of the bound ones.
fn arguments(context: &Context, invocation: &Invocation) -> Result<(), Failure> {
    let Invocation { entry, arguments, bindings } = invocation;
    if bindings.is_empty() {
        return entry.prepare(context, arguments).map(drop);
    }
    let verb = invocation.name();
    let schema = &entry.spec.input_schema;
    let is_unknown = |name: &&String| schema::fields(schema).all(|(known, _)| known != *name);
    if let Some(name) = arguments.keys().chain(bindings.keys()).find(is_unknown) {
        let known = names(&schema.clone().into());
        return Err(Failure::Error(format!("{verb} has no argument `{name}`; its arguments are {known}")));
    }
    if let Some(name) = bindings.keys().find(|name| arguments.contains_key(*name)) {
        return Err(Failure::Error(format!("`{name}` is both in `args` and bound to a field")));
    }
    if let Some(name) = schema::mistyped_argument(schema, arguments) {
        return Err(Failure::Error(format!("{verb} takes `{name}` as {}", schema["properties"][name]["type"])));
    }
    Ok(())
}

fn bindings(invocation: &Invocation, source: &Value) -> Result<(), Failure> {
    for (argument, name) in &invocation.bindings {
        let given =
            if source["type"].is_string() && source["type"] != "object" { source } else { field(source, name)? };
        let expected = &invocation.entry.spec.input_schema["properties"][argument];
        if let Some(given) = given["type"].as_str().filter(|given| !schema::accepts_type(expected, given)) {
            let verb = invocation.name();
            let expected = &expected["type"];
            return Err(Failure::Error(format!("{verb} takes `{argument}` as {expected}, and would get \"{given}\"")));
        }
    }
    Ok(())
}

/// Returns the field that a jq filter reads first, if that is obvious from its text. It is worth checking because jq
/// returns null for a misspelled field, and not an error.
fn leading_field(filter: &str) -> Option<&str> {
    let rest = filter.trim().trim_start_matches(['[', ' ']).strip_prefix('.')?;
    let (name, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(rest.len()));
    let rest = rest.trim_start();
    let is_read = rest.is_empty() || rest.starts_with("[]") || (rest.starts_with('|') && !rest.starts_with("|="));
    let is_identifier = name.starts_with(|c: char| !c.is_ascii_digit());
    if is_read && is_identifier && !rest.starts_with("[]?") { Some(name) } else { None }
}
