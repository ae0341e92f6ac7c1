//! Queues a trigger's firings, within its limits, and starts their runs one at a time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Firing, Trigger, TriggerFired};
use agsh_base::error::Error;
use agsh_base::sync::lock;
use agsh_base::text;
use agsh_ipc::unattended::{DEPTH_LABEL, LauncherCommand, Report, TRIGGER_LABEL};
use agsh_sys::clock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::error::ControlError;
use crate::log_entry::user_event;
use crate::run::Run;
use crate::triggers::depth::MAX_DEPTH;
use crate::triggers::service::{ArmedTrigger, Cause, Triggers};

/// How many firings of one trigger may wait for its current run to end.
pub(crate) const MAX_WAITING: usize = 16;
/// How much input the waiting firings of all of a user's triggers may hold.
const MAX_WAITING_BYTES: usize = 32 << 20;
const KEPT_OUTPUT_BYTES: usize = 8 << 10;

impl Triggers {
    /// Finds the trigger's live run, which an earlier broker may have started.
    fn run_of(&self, armed: &ArmedTrigger) -> Option<Arc<Run>> {
        self.runs.find(|run| run.uid == armed.uid && run.scope.get(TRIGGER_LABEL) == Some(&armed.name))
    }

    pub(crate) fn is_busy(&self, armed: &ArmedTrigger) -> bool {
        *armed.pending.borrow() > 0 || self.run_of(armed).is_some()
    }

    pub(crate) async fn until_idle(&self, armed: &ArmedTrigger) {
        let _ = armed.pending.subscribe().wait_for(|&pending| pending == 0).await;
        self.until_no_run(armed).await;
    }

    async fn until_no_run(&self, armed: &ArmedTrigger) {
        while let Some(mut ended) = self.run_of(armed).map(|run| run.ended.subscribe()) {
            let _ = ended.wait_for(|&ended| ended).await;
        }
    }

    pub(crate) fn update(&self, armed: &ArmedTrigger, change: impl FnOnce(&mut Trigger)) {
        let mut stored = lock(&armed.stored);
        change(&mut stored.trigger);
        if !armed.removed.is_cancelled()
            && let Err(error) = tokio::task::block_in_place(|| stored.save(&self.home))
        {
            tracing::error!("{error}");
        }
    }

    async fn log_firing(&self, armed: &ArmedTrigger, cause: &Cause, outcome: &str, reason: &str) -> Result<(), Error> {
        let fired = TriggerFired {
            name: armed.name.clone(),
            cause: cause.what.clone(),
            depth: cause.depth,
            outcome: outcome.into(),
            reason: reason.into(),
        };
        self.log.append(vec![user_event(armed.uid, Kind::TriggerFired(fired))]).await.map_err(Error::wrap)
    }

    /// Logs, at a limited rate, that a firing was skipped, and returns the error that says why.
    pub(crate) async fn skip(&self, armed: &ArmedTrigger, cause: &Cause, reason: &str) -> ControlError {
        if armed.skips.try_acquire(reason.into(), Instant::now()) {
            let _ = self.log_firing(armed, cause, "skipped", reason).await;
        }
        ControlError::Exhausted(format!("the trigger was not fired: {reason}"))
    }

    /// Queues a firing. After a success, the trigger fires unless the services stop first.
    pub(crate) async fn queue(&self, armed: &ArmedTrigger, cause: Cause) -> Result<(), ControlError> {
        if cause.depth > MAX_DEPTH {
            let reason = format!("{MAX_DEPTH} triggered runs have each led to the next");
            return Err(self.skip(armed, &cause, &reason).await);
        }
        let Ok(slot) = armed.causes.try_reserve() else {
            return Err(self.skip(armed, &cause, &format!("{MAX_WAITING} firings are waiting")).await);
        };
        let budget = Arc::clone(
            lock(&self.input_budgets).entry(armed.uid).or_insert_with(|| Semaphore::new(MAX_WAITING_BYTES).into()),
        );
        let Ok(bytes) = budget.try_acquire_many_owned(cause.input.len().try_into().unwrap_or(u32::MAX)) else {
            let reason = format!("the user's waiting firings hold {} MiB", MAX_WAITING_BYTES >> 20);
            return Err(self.skip(armed, &cause, &reason).await);
        };
        let max_per_hour = lock(&armed.stored).trigger.when.as_ref().map_or(0, |when| when.max_per_hour);
        if !try_acquire(&mut lock(&armed.recent_firings), max_per_hour, Instant::now()) {
            return Err(self.skip(armed, &cause, &format!("it has fired {max_per_hour} times in an hour")).await);
        }
        // This leaves a trace of the firing in case the services stop before it starts.
        if self.is_busy(armed) {
            self.log_firing(armed, &cause, "queued", "").await?;
        }
        armed.pending.send_modify(|pending| *pending += 1);
        slot.send((cause, bytes));
        Ok(())
    }

    pub(crate) async fn fire_each(
        &self,
        armed: &ArmedTrigger,
        mut queue: mpsc::Receiver<(Cause, OwnedSemaphorePermit)>,
    ) {
        while let Some((cause, _bytes)) = queue.recv().await {
            self.until_no_run(armed).await;
            let mut firing =
                Firing { fired_unix_nano: clock::now_unix_nano(), cause: cause.what.clone(), ..Firing::default() };
            if let Err(error) = self.fire(armed, &cause, &mut firing).await {
                firing.error = text::clip(&error.to_string());
                let _ = self.log_firing(armed, &cause, "failed", &firing.error).await;
            }
            self.update(armed, |trigger| trigger.last = Some(firing));
            armed.pending.send_modify(|pending| *pending -= 1);
        }
    }

    async fn fire(&self, armed: &ArmedTrigger, cause: &Cause, firing: &mut Firing) -> Result<(), Error> {
        self.log_firing(armed, cause, "fired", "").await?;
        // The state, with a schedule's next time, is saved before the run starts, so that no cause fires twice.
        if cause.seq != 0 {
            lock(&armed.stored).seq = cause.seq;
        }
        self.update(armed, |trigger| trigger.last = Some(firing.clone()));
        let labels = [(TRIGGER_LABEL.into(), armed.name.clone()), (DEPTH_LABEL.into(), cause.depth.to_string())].into();
        let launch_id = lock(&armed.stored).launch_id;
        let command = LauncherCommand::Run { labels, input: cause.input.clone(), is_interactive: false };
        let mut launcher = self.launches.start(armed.uid, launch_id, &command).await?;
        loop {
            match launcher.recv().await {
                Report::Started(run) => {
                    firing.run_id = run.to_string();
                    self.update(armed, |trigger| trigger.last = Some(firing.clone()));
                }
                Report::Stdout(line) | Report::Stderr(line) => {
                    firing.output += &line;
                    text::keep_end(&mut firing.output, KEPT_OUTPUT_BYTES);
                }
                Report::Ended(code) => {
                    firing.exit_code = Some(code.into());
                    return Ok(());
                }
                Report::Failed(error) => return Err(Error::new(error)),
                Report::Watching | Report::Changed(_) => {}
            }
        }
    }
}

/// Counts a firing and returns true, unless there have been `max_per_hour` in the last hour.
fn try_acquire(recent_firings: &mut VecDeque<Instant>, max_per_hour: u32, now: Instant) -> bool {
    recent_firings.retain(|&time| now.duration_since(time) < Duration::from_hours(1));
    let has_room = recent_firings.len() < max_per_hour as usize;
    if has_room {
        recent_firings.push_back(now);
    }
    has_room
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hourly_limit_uses_a_sliding_window() {
        let mut recent_firings = VecDeque::new();
        let start = Instant::now();
        let admitted = [0, 30, 59, 60, 61, 90]
            .map(|minute| try_acquire(&mut recent_firings, 2, start + Duration::from_mins(minute)));
        assert_eq!(admitted, [true, true, false, true, false, true]);
    }
}
