//! `agsh replay --execute`: starts a run's command again or, if it had none, makes its calls again.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Write as _;

use agsh_api::proto::CallStarted;
use agsh_api::proto::event::Kind;
use agsh_api::result_limit::ResultLimit;
use agsh_base::home::Home;
use agsh_base::text;
use agsh_compare::{IDS, RunHistory, canonical};
use agsh_credentials::MARK;
use agsh_ipc::run::{RunId, Tier};
use agsh_launch::{PolicyFlags, RunFlags, Work, start_run};
use agsh_mcp::{Bridge, Verbs as _};
use agsh_policy::{Recording, SealedManifest};
use anyhow::{Context as _, anyhow, bail, ensure};
use serde_json::{Map, Value};

use crate::grpc_broker::GrpcBroker;

/// A call to make, with the result that it had.
struct Step {
    verb: String,
    arguments: Map<String, Value>,
    result: Value,
}

/// `own` is the run's manifest, if `flags` name no other.
pub(crate) async fn run(
    home: &Home,
    story: &RunHistory,
    mut flags: PolicyFlags,
    own: Option<SealedManifest>,
) -> anyhow::Result<RunId> {
    // Its commands are its user's choice, and must not run as whoever is looking into them.
    flags.user = Some(story.uid.to_string());
    flags.user().context("only its own user, or root, can do a run again")?;
    if let Some(gap) = story.gaps().first().filter(|_| story.started.command.is_empty()) {
        bail!("cannot do the run again: {gap}");
    }
    ensure!(!story.started.engine, "cannot do an engine's run again; name its parent");
    ensure!(
        own.is_none() || canonical::parse(&story.started.manifest, None)?.canonical() == story.started.manifest,
        "cannot rebuild the [model] or [engine] of the run's manifest from the log; name it with --manifest"
    );
    ensure!(
        own.is_none() || !story.started.manifest.contains(MARK),
        "the log leaves out the values of env.set and any credential in the run's manifest; name it with --manifest"
    );
    ensure!(
        !story.started.command.iter().any(|word| word.contains(MARK)),
        "cannot do the run again: the log leaves a credential out of its command"
    );
    let workspace = text::from_os(flags.workspace.as_deref().unwrap_or(".".as_ref()));
    let moved = |text: &str| text::replace_path(text, &story.started.workspace, &workspace);
    let command: Vec<OsString> = story.started.command.iter().map(|word| text::to_path(&moved(word)).into()).collect();
    let is_cut =
        story.started.command.last().is_some_and(|word| word.starts_with('[') && word.ends_with(" more arguments]"));
    ensure!(!is_cut, "cannot do the run again: its command was too long to log");
    // A command makes its own calls.
    let steps = if command.is_empty() { steps(story, &moved)? } else { Vec::new() };

    flags.record = Recording::parse(&story.started.recording);
    flags.scope = vec![("replay".into(), story.run_id.clone())];
    let tier =
        Tier::parse(&story.enforcement).ok_or_else(|| anyhow!("this agsh has no tier `{}`", story.enforcement))?;
    let work = Work::Command(command);
    // A child chose its own `env.pass`, inside a cage. And root's variables are not for another user's command.
    let is_own = story.started.parent_run_id.is_empty() && nix::unistd::getuid().as_raw() == story.uid;
    let launched = start_run(&RunFlags::again(flags, tier, own, is_own), &work, home, false, &GrpcBroker)?;
    let run = launched.run();
    if story.started.command.is_empty() {
        launched.begin(&work, &[], [false; 3])?;
        call(&Bridge::open(home.agent_socket()).await.map_err(|why| anyhow!(why))?, steps).await;
        launched.finish(None);
    } else {
        // Standard output is for the comparison.
        launched
            .pipe(&work, drop, |_, line| drop(std::io::stderr().write_all(text::printable_lines(&line).as_bytes())))?;
    }
    Ok(run)
}

/// Fails unless the log has all of every call. Without one of them, the rest could do something else.
fn steps(story: &RunHistory, moved: &impl Fn(&str) -> String) -> anyhow::Result<Vec<Step>> {
    let mut steps = BTreeMap::new();
    for (seq, kind) in story.kinds() {
        match kind {
            Kind::CallStarted(call) if call.parent_call_id == 0 => {
                let mut arguments =
                    arguments(call).map_err(|why| anyhow!("cannot call {} again (event {seq}): {why}", call.verb))?;
                arguments.values_mut().for_each(|value| rewrite(value, moved));
                steps.insert(call.call_id, Step { verb: call.verb.clone(), arguments, result: Value::Null });
            }
            Kind::CallEnded(call) => {
                steps
                    .entry(call.call_id)
                    .and_modify(|step| step.result = serde_json::from_str(&call.result).unwrap_or_default());
            }
            _ => {}
        }
    }
    Ok(steps.into_values().collect())
}

fn arguments(call: &CallStarted) -> Result<Map<String, Value>, String> {
    let mut arguments: Map<String, Value> = serde_json::from_str(&call.arguments).map_err(|error| error.to_string())?;
    if arguments.contains_key("sha256") {
        return Err("its arguments were too long to log".into());
    }
    if call.arguments.contains(MARK) || call.target.contains(MARK) {
        return Err("the log leaves a credential out of its arguments".into());
    }
    // The target is the URL without the values of its query.
    if let Some(url) = arguments.get_mut("url").filter(|_| call.target.contains("://") && !call.target.contains('?')) {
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
        Value::Array(items) => items.iter_mut().for_each(|item| rewrite(item, change)),
        Value::Object(fields) => fields.values_mut().for_each(|field| rewrite(field, change)),
        _ => {}
    }
}

async fn call(bridge: &Bridge, steps: Vec<Step>) {
    // What the old run made and named, and its counterpart in the new.
    let mut ids: Vec<(&str, Value, Value)> = Vec::new();
    for Step { verb, mut arguments, result } in steps {
        for (name, value) in &mut arguments {
            if let Some((.., new)) = ids.iter().rfind(|(key, old, _)| key == name && old == value) {
                value.clone_from(new);
            }
        }
        let outcome = bridge.call(verb, arguments, ResultLimit::default(), None).await.structured;
        ids.extend(IDS.into_iter().filter_map(|key| Some((key, result.get(key)?.clone(), outcome.get(key)?.clone()))));
    }
}
