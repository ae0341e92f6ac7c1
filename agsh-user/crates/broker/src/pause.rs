//! Pauses and resumes runs. The log is the record of whether a run is paused, and each new broker sends that state to
//! the enforcer again.

use std::sync::Arc;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{self, Event, Intervention};
use agsh_base::sync::lock;
use agsh_ipc::batch::{FromBroker, HookFault};
use agsh_ipc::run::Tier;
use agsh_verbs::Failure;

use crate::broker::Broker;
use crate::control::{ControlApi, run_to_completion};
use crate::error::ControlError;
use crate::log_entry::user_event;
use crate::principal::Principal;
use crate::run::Run;

fn event(run: &Run, paused: bool, by: &str) -> Event {
    let kind = if paused { Kind::RunPaused } else { Kind::RunResumed };
    run.event(kind(Intervention { by: by.into() }))
}

impl ControlApi {
    /// Pauses or resumes a run and its descendants, and returns once that has taken effect.
    pub async fn set_paused(
        &self,
        principal: &Principal,
        run_id: &str,
        paused: bool,
    ) -> Result<proto::Run, ControlError> {
        let broker = Arc::clone(&self.0);
        let run = self.controllable_run(principal, run_id)?;
        let by = principal.name.clone();
        run_to_completion(async move {
            broker.set_paused(&run, paused, &by).await?;
            Ok(run.describe())
        })
        .await
    }
}

impl Broker {
    async fn set_paused(&self, run: &Arc<Run>, paused: bool, by: &str) -> Result<(), ControlError> {
        let guard = self.pause_lock.lock().await;
        if !paused && self.has_paused_parent(run) {
            return Err(ControlError::Conflict("this run's parent is paused; resume that".into()));
        }
        if !paused
            && run.record().tier == Tier::Bpf
            && let Some(reason) = &*lock(&self.hook_fault)
        {
            return Err(ControlError::Conflict(format!("agsh keeps its runs frozen, since {reason}")));
        }
        let family: Vec<_> =
            self.runs.with_descendants(run).into_iter().filter(|run| *run.paused.borrow() != paused).collect();
        if !family.is_empty() {
            self.log.append(family.iter().map(|run| event(run, paused, by)).collect()).await?;
        }
        for run in family {
            self.apply_pause(&run, paused);
        }
        // A child that started during the write above was not in `family`, and saw its parent as still running.
        let mut late = Vec::new();
        for member in self.runs.with_descendants(run) {
            if paused && !*member.paused.borrow() {
                self.apply_pause(&member, true);
                late.push(event(&member, true, by));
            }
        }
        if !late.is_empty() {
            self.log.append(late).await?;
        }
        drop(guard);
        self.enforcer.flush(Some(run.record().id)).await;
        Ok(())
    }

    /// Records the hooks' current fault. If it is new, this logs it and pauses each run of the bpf tier. The enforcer
    /// has already frozen them all, and the pause keeps them frozen after the fault has cleared.
    pub(crate) async fn handle_hook_fault(&self, fault: Option<HookFault>) {
        *lock(&self.hook_fault) = fault.as_ref().map(|fault| fault.reason.clone());
        let Some(HookFault { reason, is_new: true }) = fault else { return };
        let _guard = self.pause_lock.lock().await;
        let mut runs = self.runs.live();
        runs.retain(|run| run.record().tier == Tier::Bpf && !*run.paused.borrow());
        let by = format!("agsh, since {reason}");
        let mut events = vec![user_event(0, Kind::HooksUnreliable(proto::HooksUnreliable { reason }))];
        for run in runs {
            self.apply_pause(&run, true);
            events.push(event(&run, true, &by));
        }
        self.log.append_with_retry(events, Vec::new()).await;
    }

    fn has_paused_parent(&self, run: &Run) -> bool {
        self.runs.parent_of(run.record()).is_some_and(|parent| *parent.paused.borrow())
    }

    fn apply_pause(&self, run: &Run, paused: bool) {
        run.paused.send_replace(paused);
        let _ = self.enforcer.outbox.send(FromBroker::Pause { run: run.record().id, paused });
    }

    /// Restores the pause state that the log records for a run that is new to this broker. A child that was starting
    /// while its parent was paused is paused too, and the event for that is returned.
    pub(crate) fn restore_pause(&self, run: &Run, was_paused: Option<bool>) -> Option<Event> {
        if was_paused != Some(true) && self.has_paused_parent(run) {
            self.apply_pause(run, true);
            return Some(event(run, true, "agsh, since its parent is paused"));
        }
        if let Some(paused) = was_paused {
            self.apply_pause(run, paused);
        }
        None
    }
}

impl Run {
    /// Holds a call back while the run is paused. A call that fails here is neither charged nor logged.
    pub(crate) async fn wait_until_resumed(&self, cancelled: impl Future<Output = ()>) -> Result<(), Failure> {
        let mut paused = self.paused.subscribe();
        let mut ended = self.ended.subscribe();
        tokio::select! {
            biased;
            _ = paused.wait_for(|&paused| !paused) => Ok(()),
            _ = ended.wait_for(|&ended| ended) => Err(Failure::Error("the run ended while it was paused".into())),
            () = cancelled => Err(Failure::Error("the call was cancelled".into())),
        }
    }
}
