//! Waits for a trigger's source (a schedule, files or the log), and queues a firing for each occurrence.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use agsh_api::proto;
use agsh_api::proto::event::Kind;
use agsh_audit::{Error, Filter, Follower};
use agsh_base::sync::lock;
use agsh_base::text;
use agsh_ipc::unattended::{LauncherCommand, Report, TRIGGER_LABEL};
use agsh_sys::clock;
use agsh_triggers::clock::{Decision, decide};
use agsh_triggers::schedule::Schedule;
use agsh_triggers::when::{Matches, Source};
use tokio::time::Instant;

use crate::error::ControlError;
use crate::stored_launches::UnattendedLauncher;
use crate::triggers::depth::{MAX_DEPTH, depth_of};
use crate::triggers::service::{ArmedTrigger, Cause, Triggers};

/// How soon a schedule notices that the clock was set, or that the machine was suspended.
const CLOCK_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A firing that is later than this is reported as missed.
const LATE_NANOS: i64 = 60_000_000_000;
/// Files that never stop changing still cause a firing, after this many debounce periods.
const MAX_DEBOUNCES: u32 = 10;
/// How many changed paths one firing passes to its run. Further ones are dropped.
const MAX_CHANGED: usize = 1000;
/// The delay before a retry starts at the minimum, and doubles with each failure up to the maximum.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(1);

/// Changes to files that have not caused a firing yet.
struct Changes {
    paths: BTreeSet<String>,
    depth: u32,
    first: Instant,
    last: Instant,
}

impl Triggers {
    pub(crate) async fn wait_for(self: &Arc<Self>, armed: &ArmedTrigger, source: Source) {
        match source {
            Source::Cron(schedule) => self.run_schedule(armed, &schedule).await,
            Source::Watch(debounce) => self.watch_files(armed, debounce).await,
            Source::Webhook => {}
            Source::Events(kinds, matches) => {
                let seq = lock(&armed.stored).seq;
                let filter = Filter { uid: Some(armed.uid), kinds, from_seq: seq + 1, ..Filter::default() };
                // `seq` is the event of the last firing. Whatever retention has pruned since then was already read.
                let mut follower = Follower::from_oldest_kept(filter);
                while let Err(error) = self.follow_log(armed, &mut follower, &matches).await {
                    armed.set_problem(&error.to_string());
                    tokio::time::sleep(MAX_RETRY_DELAY).await;
                }
            }
        }
    }

    async fn run_schedule(&self, armed: &ArmedTrigger, schedule: &Schedule) {
        // This forces a first decision, since the clock may have been set while no broker was running.
        let mut last_reading = i64::MAX;
        loop {
            let due = lock(&armed.stored).trigger.next_unix_nano;
            let now = clock::now_unix_nano();
            let has_stepped_back = now < last_reading;
            last_reading = now;
            if !has_stepped_back && (due == 0 || now < due) {
                let early = u64::try_from(due.saturating_sub(now)).map_or(Duration::MAX, Duration::from_nanos);
                tokio::time::sleep(early.min(CLOCK_POLL_INTERVAL)).await;
                continue;
            }
            let Decision { fires, next } = decide(schedule, &armed.describe(), now);
            if !fires {
                if next != due {
                    self.update(armed, |trigger| trigger.next_unix_nano = next);
                }
                continue;
            }
            // The new time is saved to disk when the trigger fires.
            lock(&armed.stored).trigger.next_unix_nano = next;
            let missed = if now - due > LATE_NANOS { ", which was missed" } else { "" };
            let cause = Cause::new(format!("the schedule's {}{missed}", proto::rfc3339(due, 0)), String::new());
            if self.is_busy(armed) {
                self.skip(armed, &cause, "its last run has not ended").await;
            } else {
                let _ = self.queue(armed, cause).await;
            }
        }
    }

    async fn watch_files(&self, armed: &ArmedTrigger, debounce: Duration) {
        let launch_id = lock(&armed.stored).launch_id;
        let mut launcher = None;
        let mut delay = MIN_RETRY_DELAY;
        let mut retry = Instant::now();
        let mut changes = None::<Changes>;
        let mut unfired = BTreeSet::new();
        armed.set_problem("it is not watching yet");
        loop {
            let next_report = async {
                if let Some(launcher) = &mut launcher {
                    return Some(UnattendedLauncher::recv(launcher).await);
                }
                tokio::time::sleep_until(retry).await;
                None
            };
            let due =
                changes.as_ref().map(|changes| (changes.last + debounce).min(changes.first + debounce * MAX_DEBOUNCES));
            // Changes accumulate while the trigger's run is live, and are merged into one firing.
            let settled = async {
                tokio::time::sleep_until(due?).await;
                self.until_idle(armed).await;
                Some(())
            };
            let report = tokio::select! {
                biased;
                Some(()) = settled => {
                    let Some(Changes { paths, depth, .. }) = changes.take() else { continue };
                    let first_path = paths.first().map(|path| text::clip(path)).unwrap_or_default();
                    let what = format!("a change to {first_path}");
                    let input = paths.iter().map(|path| text::printable(path) + "\n").collect();
                    let refusal = self.queue(armed, Cause { what, input, depth, seq: 0 }).await.err();
                    armed.set_problem(&refusal.as_ref().map(ToString::to_string).unwrap_or_default());
                    // Paths that were refused for their depth are included in the next change. After any other refusal
                    // they are retried later, when the rate limit may allow it.
                    let later = Instant::now() + MAX_RETRY_DELAY;
                    match refusal {
                        Some(_) if depth > MAX_DEPTH => unfired = paths,
                        Some(_) => changes = Some(Changes { paths, depth, first: later, last: later }),
                        None => {}
                    }
                    continue;
                }
                report = next_report => report,
            };
            let report = match report {
                Some(report) => report,
                None => match self.launches.start(armed.uid, launch_id, &LauncherCommand::Watch).await {
                    Ok(started) => {
                        launcher = Some(started);
                        continue;
                    }
                    Err(error) => Report::Failed(error.to_string()),
                },
            };
            match report {
                Report::Watching => {
                    armed.set_problem("");
                    delay = MIN_RETRY_DELAY;
                }
                Report::Changed(paths) => {
                    let now = Instant::now();
                    let depth = self.ended.depth_of_changes(&self.runs, armed.uid, &paths);
                    let all = changes.get_or_insert_with(|| Changes {
                        paths: std::mem::take(&mut unfired),
                        depth,
                        first: now,
                        last: now,
                    });
                    all.depth = all.depth.max(depth);
                    all.last = now;
                    all.paths.extend(paths.into_iter().take(MAX_CHANGED - all.paths.len()));
                }
                Report::Failed(problem) => {
                    armed.set_problem(&problem);
                    launcher = None;
                    retry = Instant::now() + delay;
                    delay = (delay * 2).min(MAX_RETRY_DELAY);
                }
                _ => {}
            }
        }
    }

    async fn follow_log(
        self: &Arc<Self>,
        armed: &ArmedTrigger,
        follower: &mut Follower,
        matches: &Matches,
    ) -> Result<(), ControlError> {
        let mut committed = self.log.committed();
        loop {
            let through = *committed.borrow_and_update();
            while !follower.has_read(through) {
                let mut moved = follower.clone();
                let page;
                (page, *follower) =
                    self.readers.read(armed.uid, move |log| Ok((moved.page(log, through), moved))).await?;
                let page = match page {
                    Err(Error::Damaged { seq }) => {
                        follower.skip_past(seq);
                        self.skip(armed, &Cause::new(format!("event {seq}"), String::new()), "it is damaged").await;
                        continue;
                    }
                    Err(error) if error.is_damage() => {
                        follower.skip_past(through);
                        let cause = Cause::new(format!("events up to {through}"), String::new());
                        self.skip(armed, &cause, "a page of the log is damaged").await;
                        continue;
                    }
                    page => page?,
                };
                armed.set_problem("");
                // A trigger never fires for the events of its own runs.
                for event in page.iter().filter(|event| event.scope.get(TRIGGER_LABEL) != Some(&armed.name)) {
                    if let Some(Kind::EventsMissed(gap)) = &event.kind {
                        let cause =
                            Cause::new(format!("events {} to {}", gap.from_seq, gap.through_seq), String::new());
                        self.skip(armed, &cause, "retention dropped them before they were read").await;
                        continue;
                    }
                    let json = serde_json::json!(event);
                    if matches.matches_event(&json) {
                        let cause = Cause {
                            what: format!("event {}", event.seq),
                            input: format!("{json}\n"),
                            depth: depth_of(&event.scope) + 1,
                            seq: event.seq,
                        };
                        let _ = self.queue(armed, cause).await;
                    }
                }
            }
            if committed.changed().await.is_err() {
                return Ok(());
            }
        }
    }
}
