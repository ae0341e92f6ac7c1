//! Calls one verb for each item of a list. This serves a pipeline's `for_each`, and calls that pass a list's handle in
//! place of a single item.

use std::time::Duration;

use agsh_api::verb_spec::Object;
use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt as _};
use serde_json::Value;

use crate::answer::Answer;
use crate::context::{Call, Context, Entry, Prepared};
use crate::failure::Failure;
use crate::json;
use crate::results::{cut, store};

/// Each item costs a call and two log events. A model that has more items should filter its list.
pub(crate) const MAX_ITEMS: usize = 1000;
/// Each call in progress uses a thread in the run, and possibly a process.
pub(crate) const MAX_PARALLEL: usize = 8;
/// The limit on the data that one step passes to the next, which the broker holds in memory.
pub(crate) const MAX_STEP_OUTPUT_BYTES: usize = 16 << 20;
/// The timeout of a call that makes other calls, unless `limits.call_timeout` is lower. Each inner call also has its
/// own.
pub(crate) const TIMEOUT: Duration = Duration::from_hours(1);

pub(crate) struct FanOut {
    pub verb: String,
    /// The arguments that all the calls share.
    pub fixed: Object,
    /// For each item, `Ok` with its own arguments, or `Err` with a value to use as its result without making a call.
    pub items: Vec<Result<Object, Value>>,
    pub parallel: usize,
}

pub(crate) struct FanOutResults {
    /// One result for each item, in order. That of a failed call holds the item's arguments and an `error`.
    pub results: Vec<Value>,
    pub failed: usize,
}

pub(crate) fn check_item_count(items: usize) -> Result<(), Failure> {
    if items > MAX_ITEMS {
        return Err(Failure::Error(format!(
            "the list has {items} items, over the limit of {MAX_ITEMS} for a fan-out, so none was called; filter it \
             first"
        )));
    }
    Ok(())
}

pub(crate) fn check_size(bytes: usize) -> Result<(), Failure> {
    if bytes > MAX_STEP_OUTPUT_BYTES {
        let limit = MAX_STEP_OUTPUT_BYTES >> 20;
        return Err(Failure::Error(format!(
            "the results are over the limit of {limit} MiB; take fewer items, or less of each"
        )));
    }
    Ok(())
}

impl FanOut {
    pub(crate) async fn run(self, call: &Call) -> Result<FanOutResults, Failure> {
        let Self { verb, fixed, items, parallel } = self;
        let total = items.len();
        let mut bytes = 0;
        let mut output = FanOutResults { results: vec![Value::Null; total], failed: 0 };
        let mut waiting = items.into_iter().enumerate();
        let mut running = FuturesUnordered::new();
        for done in 1.. {
            for (index, own_args) in waiting.by_ref().take(parallel - running.len()) {
                let step = own_args.map(|own_args| {
                    let arguments = fixed.clone().into_iter().chain(own_args.clone()).collect();
                    (call.steps.step(&verb, arguments), own_args)
                });
                running.push(async move {
                    match step {
                        Ok((result, own_args)) => {
                            (index, result.await.map(Value::from).map_err(|failure| (own_args, failure)))
                        }
                        Err(placeholder) => (index, Ok(placeholder)),
                    }
                });
            }
            let Some((index, result)) = running.next().await else { break };
            output.results[index] = match result {
                Ok(value) => value,
                Err((mut own_args, failure)) => {
                    output.failed += 1;
                    own_args.insert("error".into(), failure.to_object().into());
                    own_args.into()
                }
            };
            bytes += cut::memory_size(&output.results[index]);
            check_size(bytes)?;
            call.report_progress(|| format!("{verb}: {done} of {total}"));
        }
        Ok(output)
    }
}

/// Prepares a fan-out if the verb's item argument is a handle. Otherwise returns `None`.
pub(crate) fn prepare(entry: &Entry, context: &Context, arguments: &Object) -> Option<Result<Prepared, Failure>> {
    let handle = arguments.get(entry.item)?.as_str().filter(|text| store::is_handle(text))?;
    Some(over_handle(entry, context, handle, arguments))
}

fn over_handle(entry: &Entry, context: &Context, handle: &str, fixed: &Object) -> Result<Prepared, Failure> {
    let verb = entry.spec.name.as_str();
    let name = entry.item;
    if !entry.spec.read_only {
        return Err(Failure::Error(format!(
            "{handle} is a list's handle, and only a verb that changes nothing fans out by itself. To call {verb} for \
             each item, use a pipeline of get_result and for_each. For a file of that name, write ./{handle}"
        )));
    }
    let kept = context.results.get(handle)?;
    let list = kept.list().ok_or_else(|| Failure::Error(format!("{handle} is not a list")))?;
    check_item_count(list.len())?;
    let own_args = |item: &Value| {
        let value = if item.is_object() { item.get(name) } else { Some(item) };
        let value = value.filter(|value| value.as_str().is_some_and(|text| !store::is_handle(text)));
        value.map(|value| Object::from_iter([(name.into(), value.clone())])).ok_or_else(|| Failure::Quoting {
            message: format!("{verb} takes a `{name}`, which an item of {handle} lacks"),
            detail: format!("it has {}", json::describe_shape(item)),
        })
    };
    let items = list.iter().map(own_args).collect::<Result<Vec<_>, _>>()?;
    // Validate the shared arguments up front, so that an error in them is reported once and not for each item.
    if let Some(first) = items.first() {
        entry.prepare_single(context, &fixed.clone().into_iter().chain(first.clone()).collect())?;
    }
    let fan_out = FanOut {
        verb: verb.into(),
        fixed: fixed.clone(),
        items: items.into_iter().map(Ok).collect(),
        parallel: MAX_PARALLEL,
    };
    let work = move |call: Call| -> BoxFuture<'static, _> {
        Box::pin(async move {
            // Nested fan-outs would multiply the number of calls past every limit.
            if call.is_step {
                return Err(Failure::Error(
                    "within a pipeline, a handle goes to get_result, and for_each fans out".into(),
                ));
            }
            let FanOutResults { results, failed } = fan_out.run(&call).await?;
            let fields = Object::from_iter([("results".into(), results.into()), ("failed".into(), failed.into())]);
            Ok(Answer { fields, list: Some("results".into()), ..Answer::default() })
        })
    };
    Ok(Prepared {
        target: handle.into(),
        timeout: Some(TIMEOUT),
        handles_deadline: false,
        only_reads: false,
        change: None,
        work: Box::new(work),
    })
}
