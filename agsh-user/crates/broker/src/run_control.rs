//! The control API's methods for listing live and past runs, and for killing a run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{self, Event, Intervention};
use agsh_audit::{Error, Filter, Log};
use agsh_base::text::quoted;
use agsh_ipc::batch::FromBroker;
use agsh_ipc::run::{RunId, RunRecord};

use crate::control::ControlApi;
use crate::error::ControlError;
use crate::principal::{Principal, Scope};
use crate::run::Run;
use crate::search::Words;

/// How many past runs a listing shows. Older ones are still in the log.
const MAX_LISTED_RUNS: usize = 200;
/// A process that is stuck in the kernel can survive SIGKILL indefinitely.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);
/// How often to check whether a killed run is gone, for when its end cannot be logged.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

impl ControlApi {
    /// Lists the principal's live runs, oldest first. `all` adds the latest runs whose events they may read. Only
    /// runs that match `search` count.
    pub async fn runs(&self, principal: &Principal, all: bool, search: &str) -> Result<Vec<proto::Run>, ControlError> {
        principal.require_scope(Scope::RunsRead)?;
        let words = Words::of(search)?;
        let is_visible = |run: &RunRecord| principal.controls(run) || (all && principal.reads_all);
        let live =
            self.0.runs.live().into_iter().filter(|run| is_visible(run.record()) && !self.has_ended_unlogged(run));
        let mut runs: BTreeMap<_, _> = live.map(|run| (run.record().id.to_string(), run.describe())).collect();
        let live: BTreeSet<_> = runs.keys().cloned().collect();
        runs.retain(|_, run| words.match_run(run));
        if all {
            let visible = principal.event_filter()?;
            runs = self
                .0
                .readers
                .read(principal.uid, move |log| add_latest(log, visible, &words, &live, &mut runs).map(|()| runs))
                .await?;
        }
        let mut runs: Vec<_> = runs.into_values().collect();
        runs.sort_by_key(|run| run.started_unix_nano);
        Ok(runs)
    }

    /// Kills a run. Returns once its end is logged or, if the log is unwritable, once the run is gone.
    pub async fn kill(&self, principal: &Principal, run_id: &str) -> Result<(), ControlError> {
        let run = self.controllable_run(principal, run_id)?;
        self.kill_run(&run, &principal.name).await
    }

    pub(crate) async fn kill_run(&self, run: &Run, by: &str) -> Result<(), ControlError> {
        let id = run.record().id;
        // The event is queued first, but the kill does not wait for it: an unwritable log must not keep a run alive.
        let logged = self.0.log.append_eventually(run.event(Kind::RunKilled(Intervention { by: by.into() })));
        let _ = tokio::join!(biased; logged, async { self.0.enforcer.outbox.send(FromBroker::Kill(id)) });
        let mut ended = run.ended.subscribe();
        let wait = async {
            loop {
                let has_ended = tokio::time::timeout(POLL_INTERVAL, ended.wait_for(|&ended| ended)).await.is_ok();
                if has_ended || self.has_ended_unlogged(run) {
                    break;
                }
            }
        };
        let timed_out = |_| ControlError::Unavailable(format!("run {id} was killed, but has not ended yet"));
        tokio::time::timeout(KILL_TIMEOUT, wait).await.map_err(timed_out)
    }

    /// Whether the run's worker has exited while the log is unwritable, which holds back the enforcer's report of that.
    fn has_ended_unlogged(&self, run: &Run) -> bool {
        self.0.log.is_unwritable() && run.record().worker.has_ended()
    }

    /// Finds a live run that `principal` may pause, resume or kill.
    pub(crate) fn controllable_run(&self, principal: &Principal, run_id: &str) -> Result<Arc<Run>, ControlError> {
        principal.require_scope(Scope::RunsControl)?;
        let run = RunId::parse(run_id).and_then(|id| self.0.runs.find(|run| run.id == id && principal.controls(run)));
        run.ok_or_else(|| ControlError::NotFound(format!("you have no live run {}", quoted(run_id))))
    }
}

/// Adds the latest runs that have `words`, except those that are `live`.
fn add_latest(
    log: &Log,
    visible: Filter,
    words: &Words,
    live: &BTreeSet<String>,
    runs: &mut BTreeMap<String, proto::Run>,
) -> Result<(), Error> {
    let mut count = 0;
    let mut failure = None;
    log.visit_newest_first(&Filter { kinds: vec!["run_started".into()], ..visible }, u64::MAX, |event| {
        match run_from_start_event(event).filter(|run| !live.contains(&run.run_id)).map(|run| with_ending(log, run)) {
            Some(Ok(run)) if words.match_run(&run) => {
                count += 1;
                runs.insert(run.run_id.clone(), run);
            }
            Some(Err(error)) => failure = Some(error),
            None if words.is_empty() => count += 1,
            _ => {}
        }
        count < MAX_LISTED_RUNS && failure.is_none()
    })?;
    failure.map_or(Ok(()), Err)
}

/// Describes a run from its `run_started` event. Returns `None` for any other event.
pub(crate) fn run_from_start_event(event: Event) -> Option<proto::Run> {
    let Event { run_id, uid, enforcement, scope, time_unix_nano, kind: Some(Kind::RunStarted(run)), .. } = event else {
        return None;
    };
    let proto::RunStarted {
        user, command, workspace, manifest_sha256, parent_run_id, identity, engine, server, ..
    } = run;
    Some(proto::Run {
        run_id,
        uid,
        user,
        command,
        workspace,
        enforcement,
        manifest_sha256,
        started_unix_nano: time_unix_nano,
        scope,
        parent_run_id,
        identity,
        engine,
        server,
        ..proto::Run::default()
    })
}

/// Adds the ending to the description of a run that is not live. The end event may be missing or damaged.
pub(crate) fn with_ending(log: &Log, mut run: proto::Run) -> Result<proto::Run, Error> {
    run.state = "ended".into();
    match log.last(&run.run_id, "run_ended") {
        Ok(Some(Event { time_unix_nano, kind: Some(Kind::RunEnded(ending)), .. })) => {
            run.ended_unix_nano = time_unix_nano;
            run.ending = Some(ending);
        }
        Err(error) if !error.is_damage() => return Err(error),
        _ => {}
    }
    Ok(run)
}
