//! The one path that every call takes once its run is known: authorize, log, do, log.

use std::time::Instant;

use serde_json::{Map, Value};

use super::agent::Outcome;
use super::redact::{self, clip};
use super::run::Run;
use crate::audit::Log;
use crate::proto::event::Kind;
use crate::proto::{CallEnded, CallStarted, Process};
use crate::verbs::{self, Failure, Refusal};

/// `cancelled` finishing abandons the work, but the call's end is still logged.
pub async fn call(
    log: &Log,
    run: &Run,
    caller: &Process,
    verb: &str,
    arguments: &Map<String, Value>,
    cancelled: impl Future<Output = ()>,
) -> Outcome {
    let verb = clip(verb);
    let prepared = if let Some(entry) = run.verbs().find(|entry| entry.spec.name == verb) {
        (entry.prepare)(&run.context, arguments)
    } else {
        let exists = verbs::ALL.iter().any(|entry| entry.spec.name == verb);
        Err(Failure::Denied(Box::new(Refusal::of_verb(&verb, exists, &run.record().sealed.verbs))))
    };
    let started = CallStarted {
        call_id: run.next_call_id(),
        verb,
        arguments: redact::for_log(arguments),
        target: prepared.as_ref().map(|prepared| clip(&prepared.target)).unwrap_or_default(),
        process: Some(caller.clone()),
        parent_call_id: 0,
    };
    let mut ended = ending(&started);
    if let Err(error) = log.append(vec![run.event(Kind::CallStarted(started))]).await {
        return Outcome::error(format!("agsh refused the call, because its log cannot be written: {error}"));
    }

    let clock = Instant::now();
    let result = match prepared {
        Ok(prepared) => tokio::select! {
            result = prepared.work => result,
            () = cancelled => Err(Failure::Error("the call was cancelled".into())),
        },
        Err(failure) => Err(failure),
    };
    ended.duration_nanos = clock.elapsed().as_nanos().try_into().unwrap_or(u64::MAX);
    let outcome = shape(result, &mut ended);
    match log.append(vec![run.event(Kind::CallEnded(ended))]).await {
        Ok(()) => outcome,
        Err(error) => Outcome::error(format!(
            "the call was made, but its result is withheld, because the log cannot be written: {error}"
        )),
    }
}

/// The end of a call, as an error until something better is known.
pub fn ending(started: &CallStarted) -> CallEnded {
    let CallStarted { call_id, verb, target, process, .. } = started.clone();
    CallEnded { call_id, verb, target, process, outcome: "error".into(), ..CallEnded::default() }
}

fn shape(result: Result<Value, Failure>, ended: &mut CallEnded) -> Outcome {
    match result {
        Ok(structured) => {
            ended.outcome = "ok".into();
            ended.result = structured.as_object().map(redact::for_log).unwrap_or_default();
            Outcome { is_error: false, text: structured.to_string(), structured }
        }
        Err(Failure::Denied(refusal)) => {
            let structured = serde_json::to_value(&refusal).unwrap_or_default();
            let text = refusal.message.clone();
            ended.outcome = "denied".into();
            ended.denial = Some((*refusal).into());
            Outcome { is_error: true, text, structured }
        }
        Err(Failure::Error(message)) => {
            ended.error = clip(&message);
            Outcome::error(ended.error.clone())
        }
    }
}
