//! `agsh replay --execute`: runs a past run's command again. If that run had no command, repeats its verb calls.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Write as _;

use agsh_api::proto::CallStarted;
use agsh_api::proto::event::Kind;
use agsh_base::home::Home;
use agsh_base::text;
use agsh_compare::{ID_FIELDS, RunHistory, canonical};
use agsh_credentials::REDACTED;
use agsh_ipc::run::{RunId, Tier};
use agsh_launch::{PolicyFlags, RunFlags, Work, start_run};
use agsh_mcp::{Bridge, Client, Verbs as _};
use agsh_policy::{Recording, SealedManifest};
use anyhow::{Context as _, anyhow, bail, ensure};
use serde_json::{Map, Value};

use crate::grpc_broker::GrpcBroker;

/// A call from the log, with the result that it had.
struct RecordedCall {
    verb: String,
    arguments: Map<String, Value>,
    result: Value,
}

/// Repeats the run in a new one, and returns the new run's id. `past_manifest` is the past run's own manifest, or
/// `None` if `flags` name another.
pub(crate) async fn run(
    home: &Home,
    history: &RunHistory,
    mut flags: PolicyFlags,
    past_manifest: Option<SealedManifest>,
) -> anyhow::Result<RunId> {
    // The past run's user chose its commands, so they must run as that user and never as whoever is investigating them.
    flags.user = Some(history.uid.to_string());
    flags.user().context("only its own user, or root, can do a run again")?;
    if history.started.command.is_empty()
        && let Some(gap) = history.gaps().first()
    {
        bail!("cannot do the run again: {gap}");
    }
    ensure!(!history.started.engine, "cannot do an engine's run again; name its parent");
    ensure!(history.started.server.is_empty(), "cannot do a server's run again; name its parent");
    ensure!(
        past_manifest.is_none()
            || canonical::parse(&history.started.manifest, None)?.canonical() == history.started.manifest,
        "cannot rebuild the [model] or [engine] of the run's manifest from the log; name it with --manifest"
    );
    ensure!(
        past_manifest.is_none() || !history.started.manifest.contains(REDACTED),
        "the log leaves out the values of env.set and any credential in the run's manifest; name it with --manifest"
    );
    ensure!(
        !history.started.command.iter().any(|word| word.contains(REDACTED)),
        "cannot do the run again: the log leaves a credential out of its command"
    );
    let workspace = text::from_os(flags.workspace.as_deref().unwrap_or(".".as_ref()));
    let relocate = |text: &str| text::replace_path(text, &history.started.workspace, &workspace);
    let command: Vec<OsString> =
        history.started.command.iter().map(|word| text::to_path(&relocate(word)).into()).collect();
    let is_truncated =
        history.started.command.last().is_some_and(|word| word.starts_with('[') && word.ends_with(" more arguments]"));
    ensure!(!is_truncated, "cannot do the run again: its command was too long to log");
    // A command makes its own verb calls again, so calls are repeated only for a run without one.
    let calls = if command.is_empty() { recorded_calls(history, &relocate)? } else { Vec::new() };

    flags.record = Recording::parse(&history.started.recording);
    flags.scope = vec![("replay".into(), history.run_id.clone())];
    let tier = Tier::of_enforcement(&history.enforcement)
        .ok_or_else(|| anyhow!("this agsh has no tier `{}`", history.enforcement))?;
    let work = Work::Command(command);
    // Pass the caller's variables only to the caller's own top-level run. A child's `env.pass` was chosen inside a
    // sandbox, and root's variables must not reach another user's command.
    let is_own = history.started.parent_run_id.is_empty() && nix::unistd::getuid().as_raw() == history.uid;
    let launched =
        start_run(&RunFlags::for_replay(flags, tier, past_manifest, is_own), &work, home, false, &GrpcBroker)?;
    let run = launched.run();
    if history.started.command.is_empty() {
        launched.begin(&work, &[], [false; 3])?;
        repeat_calls(&Bridge::open(home.agent_socket()).await.map_err(|why| anyhow!(why))?, calls).await;
        launched.finish(None);
    } else {
        // Send the command's output to standard error, because standard output is for the comparison.
        launched.pipe(&work, drop, |_, line| {
            let _ = std::io::stderr().write_all(text::printable_lines(&line).as_bytes());
        })?;
    }
    Ok(run)
}

/// Returns the run's top-level calls. Fails unless the log has the full arguments of every call, because the later
/// calls could have other effects if one were left out.
fn recorded_calls(history: &RunHistory, relocate: &impl Fn(&str) -> String) -> anyhow::Result<Vec<RecordedCall>> {
    let mut calls = BTreeMap::new();
    for (seq, kind) in history.kinds() {
        match kind {
            Kind::CallStarted(call) if call.parent_call_id == 0 => {
                let mut arguments =
                    arguments(call).map_err(|why| anyhow!("cannot call {} again (event {seq}): {why}", call.verb))?;
                for value in arguments.values_mut() {
                    rewrite(value, relocate);
                }
                calls.insert(call.call_id, RecordedCall { verb: call.verb.clone(), arguments, result: Value::Null });
            }
            Kind::CallEnded(call) => {
                if let Some(recorded) = calls.get_mut(&call.call_id) {
                    recorded.result = serde_json::from_str(&call.result).unwrap_or_default();
                }
            }
            _ => {}
        }
    }
    Ok(calls.into_values().collect())
}

fn arguments(call: &CallStarted) -> Result<Map<String, Value>, String> {
    let mut arguments: Map<String, Value> = serde_json::from_str(&call.arguments).map_err(|error| error.to_string())?;
    if arguments.contains_key("sha256") {
        return Err("its arguments were too long to log".into());
    }
    if call.arguments.contains(REDACTED) || call.target.contains(REDACTED) {
        return Err("the log leaves a credential out of its arguments".into());
    }
    // The logged target is the URL without the values of its query, so it is the whole URL if there was no query.
    if call.target.contains("://")
        && !call.target.contains('?')
        && let Some(url) = arguments.get_mut("url")
    {
        *url = call.target.as_str().into();
    }
    match arguments.iter().find(|(_, value)| value.get("bytes").is_some()) {
        Some((name, value)) if value.get("sha256").is_some() => {
            Err(format!("the log has only a hash of `{name}`. With --record=arguments it keeps them whole"))
        }
        Some((name, _)) => Err(format!("the log never keeps `{name}`, which may hold a password")),
        None => Ok(arguments),
    }
}

fn rewrite(value: &mut Value, change: &impl Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = change(text),
        Value::Array(items) => {
            for item in items {
                rewrite(item, change);
            }
        }
        Value::Object(fields) => {
            for field in fields.values_mut() {
                rewrite(field, change);
            }
        }
        _ => {}
    }
}

async fn repeat_calls(bridge: &Bridge, calls: Vec<RecordedCall>) {
    // Maps each id that a call of the old run returned to the matching id in the new run, as (field name, old, new).
    let mut ids: Vec<(&str, Value, Value)> = Vec::new();
    for RecordedCall { verb, mut arguments, result } in calls {
        for (name, value) in &mut arguments {
            if let Some((.., new)) = ids.iter().rfind(|(key, old, _)| key == name && old == value) {
                value.clone_from(new);
            }
        }
        let outcome = bridge
            .call(verb, arguments, Client { name: "agsh replay".into(), ..Client::default() }, None)
            .await
            .structured;
        for key in ID_FIELDS {
            if let (Some(old), Some(new)) = (result.get(key), outcome.get(key)) {
                ids.push((key, old.clone(), new.clone()));
            }
        }
    }
}
