//! The state of one run's recording. It takes a checkpoint whenever a call begins or ends.

use std::fs;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agsh_base::text;
use agsh_jobs::changes::{REQUEST_VERB, Reply, Request, ToRecorder};
use agsh_sys::clock;
use anyhow::{Context as _, bail};

use crate::evidence::LogReader;
use crate::history::{History, call_name};
use crate::journal::{Call, Checkpoint, Header, Journal, Line, MAX_NOT_KEPT, NotKept, OWN_COMMAND, Writer};
use crate::scope::Scope;
use crate::store::{JournalFile, Store};
use crate::tracker::{self, Occasion, Progress, Tracker};
use crate::verbs;

/// The most commands that a journal tells apart. Later ones count as the run's own command.
const MAX_COMMANDS: u64 = 100_000;
/// Checkpoints that no verb call asks for take at most one part in this many of the time.
const REST_FACTOR: u32 = 20;

/// A copy of the workspace from before a run, whose id is not known yet.
pub struct Baseline {
    tracker: Tracker,
    first_tree: FirstTree,
    pub not_kept: Vec<NotKept>,
}

/// The baseline's file under a temporary name, which is removed if the run never starts.
struct FirstTree(PathBuf);

impl Drop for FirstTree {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl Baseline {
    /// Also completes the records of earlier runs in the workspace whose callers were killed.
    pub fn take(store: Arc<Store>, scope: Scope, progress: Progress<'_>) -> anyhow::Result<Self> {
        let directory = store.workspace_dir(&scope.workspace);
        for journal in directory.open_journals() {
            // A damaged journal must not keep later runs from being recorded. `agsh changes` reports it.
            let _ = tracker::recover(&store, &journal);
        }
        let name = format!("{}-{}.start", clock::now_unix_nano(), std::process::id());
        let first_tree = FirstTree(directory.open_directory().join(name));
        let tracker = Tracker::start(store, scope, &first_tree.0, progress)?;
        Ok(Self { not_kept: tracker.not_kept(), tracker, first_tree })
    }

    #[cfg(test)]
    pub(crate) fn stop_watching(&mut self) {
        self.tracker.stop_watching();
    }
}

pub struct Recorder {
    store: Arc<Store>,
    scope: Scope,
    run: String,
    /// The run's own command. It is empty for a run that only serves verbs.
    command: Vec<String>,
    log: Box<dyn LogReader>,
    /// `None` while the run can write nothing in its workspace.
    recording: Option<(Tracker, Writer)>,
    /// The calls that have left a job running, each with the job's id.
    jobs: Vec<(String, String)>,
    commands: u64,
    /// The earliest time for a checkpoint that can be done without.
    rested: Instant,
    /// The first failure to record.
    problem: Option<anyhow::Error>,
}

impl Recorder {
    /// Without a `baseline`, one is taken when the run first asks for more rights.
    pub fn new(
        store: Arc<Store>,
        scope: Scope,
        run: String,
        command: Vec<String>,
        log: Box<dyn LogReader>,
        baseline: Option<Baseline>,
    ) -> anyhow::Result<Self> {
        let mut recorder = Self {
            store,
            scope,
            run,
            command,
            log,
            recording: None,
            jobs: Vec::new(),
            commands: 0,
            rested: Instant::now(),
            problem: None,
        };
        if let Some(baseline) = baseline {
            recorder.start(baseline)?;
        }
        Ok(recorder)
    }

    fn start(&mut self, Baseline { tracker, first_tree, mut not_kept }: Baseline) -> anyhow::Result<()> {
        let began = clock::now_unix_nano();
        let location = self.store.workspace_dir(&self.scope.workspace).new_journal(&self.run, began, false);
        fs::rename(&first_tree.0, location.first_tree()).context("cannot keep the workspace's first state")?;
        let not_kept_count = not_kept.len();
        not_kept.truncate(MAX_NOT_KEPT);
        let header = Header { id: self.run.clone(), scope: self.scope.clone(), undoes: None, not_kept, not_kept_count };
        self.recording = Some((tracker, Writer::create(location, header)?));
        if !self.command.is_empty() {
            let text = text::clip(&text::command_line(&self.command));
            self.write(&Line::Began(Call {
                id: OWN_COMMAND.into(),
                run: self.run.clone(),
                text,
                began,
                ..Call::default()
            }));
        }
        Ok(())
    }

    /// Returns the inotify descriptor, which is readable once something has changed.
    pub fn signal(&self) -> Option<BorrowedFd<'_>> {
        self.recording.as_ref()?.0.signal()
    }

    /// Returns how long the next checkpoint should wait, unless a verb call asks for it.
    pub(super) fn rest_left(&self) -> Duration {
        self.rested.saturating_duration_since(Instant::now())
    }

    fn note(&mut self, result: anyhow::Result<()>) {
        self.problem = self.problem.take().or(result.err());
    }

    fn write(&mut self, line: &Line) {
        let result = self.recording.as_mut().map_or(Ok(()), |(_, journal)| journal.append(line));
        self.note(result);
    }

    pub(crate) fn checkpoint(&mut self, occasion: Occasion, label: Checkpoint) {
        let Some((tracker, journal)) = &mut self.recording else { return };
        let began = Instant::now();
        let result = tracker.checkpoint(occasion, label, journal);
        self.rested = Instant::now() + began.elapsed() * REST_FACTOR;
        self.note(result);
    }

    /// Takes the checkpoint for a command. Without inotify each one scans the tree, so some are left out.
    fn checkpoint_for_command(&mut self) {
        if self.signal().is_some() || self.rest_left() < Duration::from_millis(100) {
            self.checkpoint(Occasion::Call, Checkpoint::default());
        }
    }

    /// Records the start of the command whose process is `pid`, and returns its id.
    pub(crate) fn begin_command(&mut self, argv: &[String], pid: u32) -> Option<String> {
        if self.recording.is_none() || self.commands == MAX_COMMANDS {
            return None;
        }
        self.checkpoint_for_command();
        self.commands += 1;
        let id = format!("c{}", self.commands);
        let text = if argv.is_empty() { format!("process {pid}") } else { text::clip(&text::command_line(argv)) };
        self.write(&Line::Began(Call {
            id: id.clone(),
            run: self.run.clone(),
            text,
            pid,
            began: clock::now_unix_nano(),
            ..Call::default()
        }));
        Some(id)
    }

    pub(crate) fn end_command(&mut self, id: String) {
        self.checkpoint_for_command();
        self.write(&Line::Ended { id, time: clock::now_unix_nano() });
    }

    /// Answers a request of the broker's.
    pub(crate) fn answer(&mut self, ToRecorder { request, running_jobs }: ToRecorder) -> anyhow::Result<Reply> {
        if self.recording.is_none() && matches!(&request, Request::CallBegins { verb, .. } if verb == REQUEST_VERB) {
            let started = Baseline::take(Arc::clone(&self.store), self.scope.clone(), &mut |_, _| {})
                .and_then(|it| self.start(it));
            self.note(started);
        }
        self.checkpoint(Occasion::Call, Checkpoint::default());
        let time = clock::now_unix_nano();
        let mut reply = Reply::default();
        match request {
            Request::CallBegins { verb, .. } if verb == REQUEST_VERB => {}
            Request::CallBegins { run, call_id, verb, text, target } => {
                self.end_jobs(running_jobs.as_deref(), time);
                self.write(&Line::Began(Call {
                    id: call_name(&self.run, &run, call_id),
                    run,
                    verb,
                    text,
                    target,
                    pid: 0,
                    began: time,
                }));
            }
            Request::CallEnds { run, call_id, job_id } => {
                let id = call_name(&self.run, &run, call_id);
                // A descendant's jobs are not listed. They count as the job that is its caller.
                match job_id.filter(|_| run == self.run) {
                    Some(job_id) => {
                        self.write(&Line::Detached(id.clone()));
                        self.jobs.push((id, job_id));
                    }
                    None => self.write(&Line::Ended { id, time }),
                }
                self.end_jobs(running_jobs.as_deref(), time);
            }
            Request::List { .. } if self.recording.is_none() => {}
            Request::List { run } => reply = verbs::list(&self.history()?, &run),
            Request::Undo { run, call_id, selection, allowed } => {
                let undone = verbs::undo(&self.store, &self.history()?, &run, &selection, allowed);
                // The kernel has no events for what this process did.
                let by = Some(call_name(&self.run, &run, call_id));
                self.checkpoint(Occasion::Call, Checkpoint { by, ..Checkpoint::default() });
                reply = undone?;
            }
            Request::CommandBegins { .. } => bail!("a command needs its process"),
        }
        Ok(reply)
    }

    fn end_jobs(&mut self, running: Option<&[String]>, time: i64) {
        let Some(running) = running else { return };
        for (id, _) in self.jobs.extract_if(.., |(_, job_id)| !running.contains(job_id)).collect::<Vec<_>>() {
            self.write(&Line::Ended { id, time });
        }
    }

    fn history(&self) -> anyhow::Result<History> {
        let (_, journal) = self.recording.as_ref().context("this run has changed nothing")?;
        Ok(History::new(Journal::read(&journal.location)?, self.log.evidence(&self.run).unwrap_or_default()))
    }

    /// Takes the last checkpoint, once every process of the run is gone. Returns the journal, if there is one.
    pub fn finish(mut self) -> anyhow::Result<Option<JournalFile>> {
        self.checkpoint(Occasion::Last, Checkpoint::default());
        let closed = self.recording.take().map(|(_, journal)| journal.close()).transpose();
        let pruned = self.store.prune_if_due();
        self.problem.map_or(pruned, Err)?;
        closed
    }
}
