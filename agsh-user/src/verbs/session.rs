//! Verbs about the run itself.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Call, Context, Effect, Entry, Failure, Verb, entry};
use crate::error::lock;
use crate::text;
use crate::worker::messages::Job;

pub struct Session {
    pub cwd: String,
}

impl Session {
    pub fn at(workspace: &std::path::Path) -> Self {
        Self { cwd: text::from_path(workspace) }
    }
}

pub fn entries() -> Vec<Entry> {
    vec![entry::<GetCapabilities>(), entry::<GetSession>(), entry::<SetCwd>()]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GetCapabilities {}

#[derive(Serialize, JsonSchema)]
pub struct Capabilities {
    verbs: Vec<String>,
    /// Patterns, by manifest key. A path covers all beneath it, and a deny beats any grant.
    rules: BTreeMap<String, Vec<String>>,
    limits: BTreeMap<String, u64>,
    enforcement: String,
    /// What the kernel does not hold for this run.
    not_enforced: Vec<String>,
    manifest_sha256: String,
}

impl Verb for GetCapabilities {
    const NAME: &str = "get_capabilities";
    const DESCRIPTION: &str = "List what this run may read, write, execute and connect to, and its limits.";
    const EFFECT: Effect = Effect::Reads;
    type Output = Capabilities;

    async fn call(self, context: &Call) -> Result<Capabilities, Failure> {
        let (record, limits) = (&context.record, &context.record.sealed.limits);
        let limits = [
            ("memory_bytes", limits.memory),
            ("processes", limits.processes),
            ("millicpus", limits.millicpus),
            ("wall_time_seconds", limits.wall_time_secs),
        ];
        Ok(Capabilities {
            verbs: record.sealed.verbs.clone(),
            rules: record.sealed.summary(),
            limits: limits.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect(),
            enforcement: record.tier.name().into(),
            not_enforced: record.not_enforced.clone(),
            manifest_sha256: record.sealed.sha256(),
        })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GetSession {}

#[derive(Serialize, JsonSchema)]
pub struct Summary {
    run_id: String,
    cwd: String,
    workspace: String,
    /// Labels such as repo, branch or issue.
    scope: BTreeMap<String, String>,
}

impl Verb for GetSession {
    const NAME: &str = "get_session";
    const DESCRIPTION: &str = "Give this run's id, current directory, workspace and scope.";
    const EFFECT: Effect = Effect::Reads;
    type Output = Summary;

    async fn call(self, context: &Call) -> Result<Summary, Failure> {
        let record = &context.record;
        let workspace = text::from_os(&record.sealed.workspace);
        Ok(Summary { run_id: record.id.to_string(), cwd: context.cwd(), workspace, scope: record.scope.clone() })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetCwd {
    /// A directory that the run may read.
    path: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Cwd {
    cwd: String,
}

impl Verb for SetCwd {
    const NAME: &str = "set_cwd";
    const DESCRIPTION: &str = "Set the directory that later paths are relative to, and that commands start in.";
    const EFFECT: Effect = Effect::Settles;
    type Output = Cwd;

    fn target(&self, context: &Context) -> String {
        context.absolute(&self.path)
    }

    async fn call(self, context: &Call) -> Result<Cwd, Failure> {
        let cwd: String = context.work(&Job::OpenDir { path: self.target(context) }).await?.value;
        lock(&context.session).cwd.clone_from(&cwd);
        Ok(Cwd { cwd })
    }

    fn restore(context: &Context, result: &serde_json::Value) {
        if let Some(cwd) = result["cwd"].as_str() {
            lock(&context.session).cwd = cwd.into();
        }
    }
}
