//! Verbs about the run itself.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::context::FILE_TIMEOUT;
use super::{Context, Effect, Failure, Verb};
use crate::text;
use crate::worker::messages::Job;

/// The broker finds a session's cwd again, after a restart, in the log's last result of this verb.
pub const SET_CWD: &str = "set_cwd";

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
    const TITLE: &str = "Show what this run may do";
    const DESCRIPTION: &str = "List what this run may read, write, execute and connect to, and its limits.";
    const EFFECT: Effect = Effect::Reads;
    type Output = Capabilities;

    async fn call(self, context: &Context) -> Result<Capabilities, Failure> {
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
pub struct Session {
    run_id: String,
    cwd: String,
    workspace: String,
    /// Labels such as repo, branch or issue.
    scope: BTreeMap<String, String>,
}

impl Verb for GetSession {
    const NAME: &str = "get_session";
    const TITLE: &str = "Show the session";
    const DESCRIPTION: &str = "Give this run's id, current directory, workspace and scope.";
    const EFFECT: Effect = Effect::Reads;
    type Output = Session;

    async fn call(self, context: &Context) -> Result<Session, Failure> {
        let record = &context.record;
        let workspace = text::from_os(&record.sealed.workspace);
        Ok(Session { run_id: record.id.to_string(), cwd: context.cwd(), workspace, scope: record.scope.clone() })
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
    const NAME: &str = SET_CWD;
    const TITLE: &str = "Change directory";
    const DESCRIPTION: &str = "Set the directory that later paths are relative to, and that commands start in.";
    const EFFECT: Effect = Effect::ChangesSession;
    type Output = Cwd;

    fn target(&self, context: &Context) -> String {
        context.absolute(&self.path)
    }

    async fn call(self, context: &Context) -> Result<Cwd, Failure> {
        let cwd: String = context.work(&Job::OpenDir { path: self.target(context) }, FILE_TIMEOUT).await?.value;
        context.set_cwd(cwd.clone());
        Ok(Cwd { cwd })
    }
}
