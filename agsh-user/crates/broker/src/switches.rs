//! Throws the switches of `[[after]]` for what only the broker sees, and learns of those that the kernel has thrown.

use std::sync::Arc;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Process, SwitchThrown};
use agsh_audit::{Filter, Log};
use agsh_base::error::{Context as _, Error, Result};
use agsh_base::sync::lock;
use agsh_base::text;
use agsh_common::event::Record;
use agsh_common::layers::MAX_SWITCHES;
use agsh_egress::Requester;
use agsh_ipc::batch::{Change, Thrown};
use agsh_ipc::run::Tier;
use agsh_jobs::job::Job;
use agsh_policy::Switch;
use zerocopy::FromBytes as _;

use crate::enforcer_client::EnforcerClient;
use crate::execs::up_to_nul;
use crate::explain;
use crate::run::Run;
use crate::run_table::RunTable;
use crate::switch_state::{SwitchState, with_number};

pub(crate) struct Switches {
    pub log: Log,
    pub runs: Arc<RunTable>,
    pub enforcer: Arc<EnforcerClient>,
}

impl Switches {
    /// Returns once the broker knows of every switch that the run has thrown so far, and the worker too if it must.
    pub(crate) async fn catch_up(self: &Arc<Self>, run: &Arc<Run>) -> Result<()> {
        const FAILURE: &str = "cannot tell whether a switch of [[after]] has been thrown";
        let record = run.record();
        if record.tier == Tier::Bpf {
            let unknown = record.sealed.switches_that(Switch::is_thrown_in_the_sandbox) & !run.switches.thrown();
            if unknown != 0 && !self.enforcer.flush(Some(record.id)).await {
                return Err(Error::new(FAILURE));
            }
        }
        while record.tier == Tier::Landlock && !record.sealed.switches.is_empty() {
            let causes = run.switches.causes(0);
            let job = Job::SyncSwitches(causes.clone());
            let (done, _) = run.context.services.worker.ask::<Vec<(usize, String)>>(&job).await.context(FAILURE)?;
            let reads = done.result.map_err(|failure| Error::with_cause(FAILURE, Error::new(failure.message)))?;
            for (index, path) in reads.into_iter().filter(|(index, _)| causes.get(*index) == Some(&None)) {
                self.throw(run, 1 << index, "read", path).await?;
            }
            if run.switches.causes(0) == causes {
                break;
            }
        }
        // Another task may have noted a switch, and not have applied it to this run yet.
        if run.switches.thrown() != 0 {
            run.apply_grants();
        }
        Ok(())
    }

    /// Throws the run's switches that have a bit in `switches`. Returns once the kernel holds the run to them.
    pub(crate) async fn throw(
        self: &Arc<Self>,
        run: &Arc<Run>,
        switches: u8,
        operation: &str,
        target: String,
    ) -> Result<()> {
        for index in (0..run.switches.0.len()).filter(|index| switches >> index & 1 != 0) {
            let event = describe(run, index, operation, &target, Requester::current().process);
            let (switches, run) = (Arc::clone(self), Arc::clone(run));
            // A task of its own, so that a caller who gives up cannot leave the switch half thrown.
            tokio::spawn(async move { switches.settle(&run, index, event).await })
                .await
                .context("cannot throw a switch")??;
        }
        Ok(())
    }

    async fn settle(&self, run: &Run, index: usize, event: SwitchThrown) -> Result<()> {
        let state = &run.switches.0[index];
        let mut is_settled = state.is_settled.lock().await;
        if !*is_settled {
            let logged = self.note(state, event).await;
            self.enforcer.regrant(run.record().id, Change::Throw(index)).await.map_err(Error::new)?;
            *is_settled = true;
            logged?;
        }
        Ok(())
    }

    /// Takes note of a switch that the enforcer has found thrown.
    pub(crate) async fn add_thrown(&self, Thrown { run, index, cause }: Thrown) {
        let Some(owner) = self.runs.get(run).filter(|owner| index < owner.switches.0.len()) else { return };
        let described = Record::read_from_prefix(&cause).ok().and_then(|(record, name)| {
            let run = self.runs.find(|run| run.cgroup_id == Some(record.cgroup_id()))?;
            let process = Process { pid: record.pid, name: up_to_nul(&record.process_name) };
            let operation = if record.flags & Record::PATH == 0 { "connect" } else { "read" };
            Some(describe(&run, index, operation, &explain::target(&run, &record, name)?, Some(process)))
        });
        let event = described.unwrap_or_else(|| describe(&owner, index, "", "", None));
        // The log goes on trying, and the switch holds meanwhile.
        let _ = self.note(&owner.switches.0[index], event).await;
    }

    /// Applies a switch to the broker's own checks and then logs it, unless it was thrown before.
    async fn note(&self, state: &SwitchState, event: SwitchThrown) -> Result<()> {
        let cause = event.cause();
        let index = event.index;
        let Some(owner) = self.runs.get(state.owner) else { return Ok(()) };
        let is_new = {
            let mut known = lock(&state.cause);
            let is_new = known.is_none();
            known.get_or_insert_with(|| cause.clone());
            is_new
        };
        self.apply(&owner);
        if !is_new {
            return Ok(());
        }
        self.log.append_eventually(owner.event(Kind::SwitchThrown(event))).await.context("cannot log a switch")?;
        let filter =
            Filter { run_id: Some(state.owner.to_string()), kinds: vec!["switch_thrown".into()], ..Filter::default() };
        let logged = self.log.read(&filter, MAX_SWITCHES).unwrap_or_default();
        if let Some(event) =
            logged.iter().find(|event| matches!(&event.kind, Some(Kind::SwitchThrown(it)) if it.index == index))
        {
            *lock(&state.cause) = Some(with_number(&cause, event.seq));
            self.apply(&owner);
        }
        Ok(())
    }

    fn apply(&self, owner: &Arc<Run>) {
        self.runs.with_descendants(owner).iter().for_each(|run| run.apply_grants());
    }
}

fn describe(run: &Run, index: usize, operation: &str, target: &str, process: Option<Process>) -> SwitchThrown {
    SwitchThrown {
        index: index.try_into().unwrap_or(u32::MAX),
        rule: run
            .record()
            .sealed
            .switches
            .get(index)
            .map(|switch| format!("{}: after", switch.origin))
            .unwrap_or_default(),
        operation: operation.into(),
        target: text::clip(target),
        by_run_id: run.record().id.to_string(),
        process,
    }
}
