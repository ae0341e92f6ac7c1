//! Connects a run's outside MCP servers to their sandboxes and to the log.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use agsh_api::proto::ServerChanged;
use agsh_api::proto::event::Kind;
use agsh_api::render;
use agsh_audit::Log;
use agsh_base::error::{Context as _, Error, Result};
use agsh_base::text;
use agsh_egress::Requester;
use agsh_ipc::run::{RunId, RunRecord};
use agsh_jobs::details::Program;
use agsh_jobs::job::Job;
use agsh_policy::{SealedManifest, ToolServer};
use agsh_sys::clock;
use agsh_tools::{ServerBackend, Servers};
use agsh_verbs::Observation;

use crate::broker::Broker;
use crate::run::Run;
use crate::run_table::RunTable;

const SAFE_PATH: &str = "PYTHONSAFEPATH";

struct Backend {
    run: RunId,
    runs: Arc<RunTable>,
    log: Log,
}

/// Returns the servers of a new run. Those of a child are its parent's.
pub(crate) fn of(broker: &Broker, record: &RunRecord) -> Arc<Servers> {
    if let Some(parent) = broker.runs.parent_of(record) {
        return Arc::clone(&parent.context.services.servers);
    }
    let backend: Arc<dyn ServerBackend> =
        Arc::new(Backend { run: record.id, runs: Arc::clone(&broker.runs), log: broker.log.clone() });
    Arc::new(Servers::new(&record.sealed, record.uid, &broker.pins, &backend))
}

/// Python imports from the working directory, or from beside its script. The run could put code of its own in the
/// workspace, and would then have the server's rights.
fn variables(sealed: &SealedManifest, argv: &[String]) -> BTreeMap<String, String> {
    let is_script_elsewhere = |word: &String| {
        let path = sealed.workspace.join(word);
        path.extension().is_some_and(|extension| extension == "py") && !path.starts_with(&sealed.workspace)
    };
    if argv.iter().any(is_script_elsewhere) || sealed.env_set.contains_key(SAFE_PATH) {
        return BTreeMap::new();
    }
    [(SAFE_PATH.into(), "1".into())].into()
}

/// npx takes its settings and its programs from the project in the working directory, which the run can write.
fn words(sealed: &SealedManifest, command: &[String]) -> Vec<String> {
    let mut words = command.to_vec();
    let is_npx = words.first().is_some_and(|program| Path::new(program).ends_with("npx"));
    if is_npx && !sealed.exec_prefixes().any(|path| path.starts_with(&sealed.workspace)) {
        words.insert(1, "--prefix=/tmp".into());
    }
    words
}

impl Backend {
    fn sandbox_of(&self, server: &str) -> Option<Arc<Run>> {
        self.runs.find(|run| run.parent_id() == Some(self.run) && run.server.as_deref() == Some(server))
    }
}

#[tonic::async_trait]
impl ServerBackend for Backend {
    async fn start(&self, server: &str) -> Result<Vec<OwnedFd>> {
        let owner = self.runs.get(self.run).ok_or_else(|| Error::new("the run has ended"))?;
        let sandbox =
            self.sandbox_of(server).ok_or_else(|| Error::new("its sandbox has ended, so it takes a new run"))?;
        let sealed = &sandbox.record().sealed;
        let argv =
            words(sealed, owner.record().sealed.servers.get(server).map(ToolServer::command).unwrap_or_default());
        let program =
            Program { env: variables(sealed, &argv), argv, cwd: text::from_path(&sealed.workspace), call_id: 0 };
        let worker = &sandbox.context.services.worker;
        let (done, fds) = worker
            .exchange::<()>(&Job::StartServer(program), Some(Requester::default()), |_| {})
            .await
            .context("its sandbox does not answer")?;
        done.result.map_err(|failure| Error::new(text::clip(&failure.message)))?;
        Ok(fds)
    }

    async fn denials(&self, server: &str) -> Vec<String> {
        let Some(sandbox) = self.sandbox_of(server) else { return Vec::new() };
        sandbox.context.take_new_denials().await
    }

    async fn log(&self, change: ServerChanged) -> Result<()> {
        let run = self.runs.get(self.run).ok_or_else(|| Error::new("the run has ended"))?;
        if change.action == "withheld" {
            run.context.observe(clock::since_boot(), Observation::LimitHit(render::server_change(&change)));
        }
        self.log.append(vec![run.event(Kind::ServerChanged(change))]).await.context("cannot write the log")
    }
}
