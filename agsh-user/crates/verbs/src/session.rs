//! Verbs that describe the run, and that change its working directory and variables.

use std::collections::BTreeMap;

use agsh_base::sync::lock;
use agsh_base::text;
use agsh_jobs::job::Job;
use agsh_manifest::redacted;
use agsh_policy::Limits;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::context::{Call, Context, Entry, SessionChange};
use crate::failure::Failure;
use crate::variables::{self, MAX_VARIABLES};
use crate::verb::{Effect, Verb, entry};

pub(crate) fn entries() -> Vec<Entry> {
    vec![entry::<GetCapabilities>(), entry::<GetSession>(), entry::<SetCwd>(), entry::<SetEnv>()]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct GetCapabilities {
    #[serde(default)]
    all: bool,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Capabilities {
    verbs: Vec<String>,
    /// The patterns under each manifest key. A path covers everything beneath it, and a deny overrides any grant.
    rules: BTreeMap<String, Vec<String>>,
    limits: BTreeMap<String, u64>,
    enforcement: String,
    /// The parts of the manifest that the kernel does not enforce for this run.
    not_enforced: Vec<String>,
    manifest_sha256: String,
}

/// Returns the numeric limits by name. The autonomy level is omitted, because the list of verbs already reflects it.
fn by_name(limits: &Limits) -> BTreeMap<String, u64> {
    let named = serde_json::json!(Limits { autonomy: None, ..limits.clone() });
    named.as_object().into_iter().flatten().filter_map(|(name, value)| Some((name.clone(), value.as_u64()?))).collect()
}

impl Verb for GetCapabilities {
    const NAME: &str = "get_capabilities";
    const DESCRIPTION: &str =
        "List what this run may read, write, execute and connect to, and its limits. `all` adds the system's files.";
    const EFFECT: Effect = Effect::Reads;
    const ALLOWED_AT_LIMIT: bool = true;
    type Output = Capabilities;

    async fn call(self, call: &Call) -> Result<Capabilities, Failure> {
        let record = &call.record;
        let evaluator = call.evaluator();
        let evaluator = evaluator.observed().unwrap_or(&evaluator);
        Ok(Capabilities {
            verbs: call.verb_names(),
            rules: if self.all { evaluator.sealed().summary() } else { evaluator.sealed().short_summary() },
            limits: by_name(&evaluator.sealed().limits),
            enforcement: record.enforcement().into(),
            not_enforced: record.not_enforced.clone(),
            manifest_sha256: redacted::sha256(&record.sealed),
        })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct GetSession {}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Summary {
    run_id: String,
    cwd: String,
    workspace: String,
    /// Labels such as repo, branch or issue.
    scope: BTreeMap<String, String>,
    env: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    calls_left: Option<u64>,
}

impl Verb for GetSession {
    const NAME: &str = "get_session";
    const DESCRIPTION: &str = "Give the run's id, cwd, scope, variables set and calls left.";
    const EFFECT: Effect = Effect::Reads;
    const ALLOWED_AT_LIMIT: bool = true;
    type Output = Summary;

    async fn call(self, call: &Call) -> Result<Summary, Failure> {
        let record = &call.record;
        let session = lock(&call.session);
        Ok(Summary {
            run_id: record.id.to_string(),
            cwd: session.cwd.clone(),
            workspace: text::from_path(&record.sealed.workspace),
            scope: record.scope.clone(),
            env: session.variables.iter().cloned().collect(),
            calls_left: call.calls.left(),
        })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SetCwd {
    /// A directory that the run may read.
    path: String,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Cwd {
    cwd: String,
}

impl Verb for SetCwd {
    const NAME: &str = "set_cwd";
    const DESCRIPTION: &str = "Change the directory of later paths and commands.";
    const EFFECT: Effect = Effect::Ensures;
    const RESTORES: Option<SessionChange> = Some(|_, _| ("cwd".into(), true));
    type Output = Cwd;

    fn target(&self, context: &Context) -> String {
        context.absolute(&self.path)
    }

    async fn call(self, call: &Call) -> Result<Cwd, Failure> {
        let cwd: String = call.run_job(&Job::OpenDir { path: self.target(call) }).await?.value;
        lock(&call.session).cwd.clone_from(&cwd);
        Ok(Cwd { cwd })
    }

    fn restore(context: &Context, _: &str, result: &Value) {
        if let Some(cwd) = result["cwd"].as_str() {
            lock(&context.session).cwd = cwd.into();
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SetEnv {
    name: String,
    value: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Variable {
    name: String,
    set: bool,
}

impl Verb for SetEnv {
    const NAME: &str = "set_env";
    const DESCRIPTION: &str = "Set a variable for later commands, as it is written. No value unsets it.";
    const EFFECT: Effect = Effect::Ensures;
    const RESTORES: Option<SessionChange> = Some(|name, result| (format!("env {name}"), result["set"] == true));
    type Output = Variable;

    fn target(&self, _: &Context) -> String {
        if variables::is_valid_name(&self.name) { self.name.clone() } else { String::new() }
    }

    async fn call(self, call: &Call) -> Result<Variable, Failure> {
        let Self { name, value } = self;
        variables::check(&name, value.as_deref())?;
        let set = value.is_some();
        if set && lock(&call.session).variables.iter().filter(|other| **other != name).count() >= MAX_VARIABLES {
            return Err(Failure::Error(format!("a session can set {MAX_VARIABLES} variables; unset one first")));
        }
        call.run_job::<()>(&Job::SetEnv { name: name.clone(), value }).await?;
        lock(&call.session).record_variable(&name, set);
        Ok(Variable { name, set })
    }

    fn restore(context: &Context, target: &str, result: &Value) {
        lock(&context.session).record_variable(target, result["set"] == true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limits_include_the_whole_budget() {
        let limits = Limits { calls: Some(1), tokens: Some(2), children: Some(3), ..Limits::default() };
        assert_eq!(by_name(&limits), [("calls".into(), 1), ("tokens".into(), 2), ("children".into(), 3)].into());
    }
}
