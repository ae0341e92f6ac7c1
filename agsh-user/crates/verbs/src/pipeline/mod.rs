//! The `pipeline` verb, which chains calls so that intermediate results do not pass through the model.

pub(crate) mod check;
pub(crate) mod field;
pub(crate) mod filter;
pub mod jq;
pub(crate) mod step;

use std::time::Duration;

use agsh_api::verb_spec::Object;
use agsh_tools::results::list_field;
use futures_util::{FutureExt as _, TryFutureExt as _};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::answer::Answer;
use crate::context::{Call, Context, Entry, Prepared};
use crate::failure::Failure;
use crate::fan_out::{self, FanOut, FanOutResults};
use crate::json::{is_default, object};
use crate::pipeline::step::{Invocation, Step};
use crate::results::cut;
use crate::verb::{Effect, Verb, entry};

/// Longer work is better split into several pipelines, so that the model can check each result.
const MAX_STEPS: usize = 16;
/// The limit on the steps' size as JSON. Larger content should come from a file.
const MAX_DEFINITION_BYTES: usize = 256 << 10;

pub(crate) fn entries() -> Vec<Entry> {
    vec![entry::<Pipeline>()]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Pipeline {
    #[schemars(extend("items" = { "anyOf": [{ "type": "object" }, { "type": "string" }] }))]
    pipeline: Vec<Value>,
}

#[derive(Default, Serialize, JsonSchema)]
pub(crate) struct PipelineOutput {
    /// The output of the last step.
    result: Value,
    calls: usize,
    /// The number of `for_each` items that failed. It is reported here because a later step could drop them.
    #[serde(skip_serializing_if = "is_default")]
    failed: usize,
    /// Whether any step returned a partial result.
    #[serde(skip_serializing_if = "is_default")]
    truncated: bool,
    #[serde(skip)]
    list: ListField,
}

/// Which field of a step's output holds its list.
#[derive(Clone, Copy, Default)]
enum ListField {
    #[default]
    None,
    Named(&'static str),
    /// The output is that of a server's tool.
    Unknown,
}

impl Verb for Pipeline {
    const NAME: &str = "pipeline";
    const DESCRIPTION: &str = "Chain tools in one call, and get only the last result. Steps: {tool,args,bind?}; \
        {tool:\"filter\",args:{field,include?,exclude?}} (whole value, or glob); \
        {tool:\"for_each\",subtool,bind,args?} (in parallel); a jq string. \
        bind passes fields on as arguments: \"path\" or {argument:field}. filter and for_each give an array.";
    const EFFECT: Effect = Effect::Anything;
    const LIST: Option<&str> = Some("result");
    // Each step is checked against the limits separately.
    const ALLOWED_AT_LIMIT: bool = true;
    const HANDLES_DEADLINE: bool = true;
    type Output = PipelineOutput;

    fn target(&self, context: &Context) -> String {
        self.pipeline.iter().take(MAX_STEPS).map(|step| step::label(context, step)).collect::<Vec<_>>().join(" | ")
    }

    fn timeout(&self) -> Option<Duration> {
        Some(fan_out::TIMEOUT)
    }

    async fn call(self, call: &Call) -> Result<PipelineOutput, Failure> {
        self.check_limits()?;
        let _permit = call.pipelines.acquire().await;
        let steps = self.plan(call).await?;
        let mut output = PipelineOutput::default();
        for (index, step) in steps.iter().enumerate() {
            call.report_progress(|| {
                format!("step {} of {}: {}", index + 1, steps.len(), step::label(call, &self.pipeline[index]))
            });
            let before = if index == 0 { "" } else { ", after the steps before it had run" };
            output
                .run_step(call, step)
                .await
                .map_err(|failure| self.name_failed_step(call, index, &format!("failed{before}"), failure))?;
        }
        Ok(output)
    }
}

impl Pipeline {
    fn check_limits(&self) -> Result<(), Failure> {
        let steps = self.pipeline.len();
        if steps == 0 {
            return Err(Failure::Error("the pipeline has no steps".into()));
        }
        if steps > MAX_STEPS {
            return Err(Failure::Error(format!(
                "the pipeline has {steps} steps, over the limit of {MAX_STEPS}; nothing was run"
            )));
        }
        let bytes = cut::size(&self.pipeline);
        if bytes > MAX_DEFINITION_BYTES {
            return Err(Failure::Error(format!(
                "the pipeline has {bytes} bytes, over the limit of {MAX_DEFINITION_BYTES}; nothing was run"
            )));
        }
        Ok(())
    }

    /// Parses and type-checks every step. jq filters are compiled last, because each needs a process.
    async fn plan(&self, context: &Call) -> Result<Vec<Step>, Failure> {
        let refused =
            |index| move |failure| self.name_failed_step(context, index, "was refused, so nothing was run", failure);
        let mut steps = Vec::new();
        let mut shape = None;
        for (index, definition) in self.pipeline.iter().enumerate() {
            context.load_tools(step::verb_of(definition).unwrap_or_default()).await.map_err(refused(index))?;
            let mut step = Step::read(context, definition).map_err(refused(index))?;
            shape = Some(check::step(context, &mut step, shape.as_ref()).map_err(refused(index))?);
            steps.push(step);
        }
        for (index, step) in steps.iter().enumerate() {
            if let Step::Jq(filter) = step {
                let compiled = tokio::time::timeout_at(context.deadline, jq::run(context, filter, None)).await;
                let timed_out = || Failure::Error("the call ran out of time while it waited for jq".into());
                compiled.map_err(|_| timed_out()).flatten().map_err(refused(index))?;
            }
        }
        Ok(steps)
    }

    /// Prefixes the message of `failure` with the step's number and name.
    fn name_failed_step(&self, context: &Context, index: usize, what: &str, failure: Failure) -> Failure {
        let name = |cause: String| {
            format!("step {} ({}) {what}: {cause}", index + 1, step::label(context, &self.pipeline[index]))
        };
        match failure {
            Failure::Denied(mut refusal) => {
                refusal.step = Some(index + 1);
                refusal.message = name(std::mem::take(&mut refusal.message));
                Failure::Denied(refusal)
            }
            Failure::Error(message) => Failure::Error(name(message)),
            Failure::Quoting { message, detail } => Failure::Quoting { message: name(message), detail },
        }
    }
}

impl PipelineOutput {
    async fn run_step(&mut self, call: &Call, step: &Step) -> Result<(), Failure> {
        let input = self.result.take();
        let list = std::mem::take(&mut self.list);
        self.result = match step {
            Step::Call(invocation) => {
                let arguments = invocation.arguments.clone().into_iter().chain(invocation.bind(&input)?).collect();
                let mut result = Value::Object(call.steps.step(invocation.name(), arguments).await?);
                self.calls += 1;
                self.truncated |= is_partial(&result);
                self.list = match invocation.entry.list {
                    Some(name) => ListField::Named(name),
                    None if invocation.is_tool() => ListField::Unknown,
                    None => ListField::None,
                };
                if invocation.is_get_result() { result["value"].take() } else { result }
            }
            Step::Filter(filter) => {
                let arguments = json!({ "field": filter.field });
                let filter = filter.clone();
                self.transform(call, "filter", arguments, move |_| async move {
                    filter.apply(items(input, list, Some(&filter.field))).await.map(Value::from)
                })
                .await?
            }
            Step::ForEach { invocation, parallel } => {
                self.for_each(call, invocation, *parallel, items(input, list, invocation.bindings.values().next()))
                    .await?
            }
            Step::Jq(filter) => {
                let arguments = json!({ "filter": filter });
                let filter = filter.clone();
                self.transform(call, "jq", arguments, |call| async move { jq::run(&call, &filter, Some(input)).await })
                    .await?
            }
        };
        fan_out::check_size(cut::memory_size(&self.result))
    }

    /// Runs `work` as a separate call, so that it is charged, logged and timed like any other.
    async fn transform<F: Future<Output = Result<Value, Failure>> + Send + 'static>(
        &mut self,
        call: &Call,
        name: &'static str,
        arguments: Value,
        work: impl FnOnce(Call) -> F + Send + 'static,
    ) -> Result<Value, Failure> {
        let answer = |result| Answer { fields: Object::from_iter([("result".into(), result)]), ..Answer::default() };
        let work = Box::new(move |call| work(call).map_ok(answer).boxed());
        let prepared = Prepared {
            target: String::new(),
            timeout: None,
            handles_deadline: false,
            only_reads: false,
            change: None,
            work,
        };
        let mut fields = call.steps.transform(name, object(arguments), prepared).await?;
        self.calls += 1;
        Ok(fields.remove("result").unwrap_or_default())
    }

    async fn for_each(
        &mut self,
        call: &Call,
        invocation: &Invocation,
        parallel: usize,
        items: Vec<Value>,
    ) -> Result<Value, Failure> {
        fan_out::check_item_count(items.len())?;
        // An item that failed in an earlier step is passed through with its error, in the same position.
        let has_failed = |item: &Value| item["error"]["message"].is_string();
        // If no item can be bound, the step itself is wrong, so fail it as a whole.
        let mut succeeded = items.iter().filter(|item| !has_failed(item));
        if let Some(Err(failure)) = succeeded.next().map(|item| invocation.bind(item))
            && succeeded.all(|item| invocation.bind(item).is_err())
        {
            return Err(failure);
        }
        let bind = |item: Value| -> Result<Object, Value> {
            if has_failed(&item) {
                return Err(item);
            }
            invocation.bind(&item).map_err(|failure| {
                self.failed += 1;
                json!({ "error": failure.to_object() })
            })
        };
        let items: Vec<_> = items.into_iter().map(bind).collect();
        self.calls += items.iter().flatten().count();
        let fan_out = FanOut { verb: invocation.name().into(), fixed: invocation.arguments.clone(), items, parallel };
        let FanOutResults { results, failed } = fan_out.run(call).await?;
        self.failed += failed;
        self.truncated |= results.iter().any(is_partial);
        Ok(results.into())
    }
}

fn is_partial(result: &Value) -> bool {
    result["truncated"] == true || result["timed_out"] == true
}

/// Returns the items of a step's output. A value that is not a list counts as a list of one, because a single jq output
/// is not wrapped in an array. `wanted` is a field that the next step reads of each item.
fn items(mut input: Value, list: ListField, wanted: Option<&String>) -> Vec<Value> {
    let list = match (list, input.as_object()) {
        (ListField::Named(name), _) => Some(name.to_owned()),
        (ListField::Unknown, Some(fields)) if fields.is_empty() => return Vec::new(),
        (ListField::Unknown, Some(fields)) => list_field(fields, wanted.map(String::as_str)).map(Into::into),
        _ => None,
    };
    match list.and_then(|list| input.get_mut(list)).map(Value::take).unwrap_or(input) {
        Value::Array(items) => items,
        one => vec![one],
    }
}
