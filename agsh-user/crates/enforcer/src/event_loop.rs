//! Hands the broker one batch of news at a time, and forgets nothing until it is in the log.

use std::os::fd::AsFd as _;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use agsh_base::error::{Context as _, Result};
use agsh_base::sync::lock;
use agsh_bpf::{Events, Kernel};
use agsh_ipc::batch::{Batch, BrokerInit, Counters, FromBroker, HookFault, Purpose};
use agsh_ipc::ending::Reason;
use agsh_ipc::run::{RunId, RunRecord, Tier};
use agsh_policy::Grant;
use agsh_sys::{memory, wire};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signalfd::SignalFd;

use crate::broker::{self, BrokerProcess};
use crate::runtime::Runtime;
use crate::selection::Selection;
use crate::state::Enforcer;
use crate::watched::Watched;
use crate::{gateway, grants};

/// Keeps a batch under the limit of a message even if every record is of the largest size.
const MAX_STARTS_IN_A_BATCH: usize = 4;
/// How often losses and limits are looked at when nobody asks, and how soon a failed broker is tried again.
const TICK: Duration = Duration::from_secs(1);

pub(crate) enum Notice {
    Kernel(Arc<Kernel>, Events),
    Started(Watched),
    Regranted(Arc<RunRecord>),
    Answered(u64, Result<(), String>),
    /// The run holds more than it should, and that could not be mended.
    Unholdable(RunId),
    /// With the reason. The sender is told once that is in the log, and each run of the bpf tier is paused.
    HooksUnreliable(String, mpsc::Sender<()>),
    HooksReliable,
}

/// A request for everything up to a position of the ring buffer.
struct Sync {
    number: u64,
    run: Option<RunId>,
    position: u64,
}

/// What to do once the broker acknowledges the batch that it has.
struct Unacknowledged {
    position: Option<u64>,
    started: Vec<RunId>,
    ended: Vec<RunId>,
    has_new_fault: bool,
    /// The broker has said that it cannot log the batch now.
    is_stalled: bool,
}

pub(crate) struct EventLoop<'a> {
    enforcer: &'a Arc<Enforcer>,
    runtime: &'a Runtime,
    broker: Option<BrokerProcess>,
    kernel: Option<Arc<Kernel>>,
    events: Option<Events>,
    runs: Vec<Watched>,
    syncs: Vec<Sync>,
    selection: Selection,
    /// What the broker has yet to hear of changes to grants.
    regranted: Vec<(RunId, Vec<Grant>)>,
    answers: Vec<(u64, Result<(), String>)>,
    /// Why the hooks cannot be relied on, and who waits for that to be logged.
    hook_fault: Option<String>,
    on_fault_logged: Option<mpsc::Sender<()>>,
    /// Whether the broker has yet to hear that a fault is over.
    has_recovered: bool,
    unacknowledged: Option<Unacknowledged>,
    next_tick: Instant,
    removals: Vec<JoinHandle<()>>,
    is_done: bool,
}

impl<'a> EventLoop<'a> {
    pub(crate) fn start(enforcer: &'a Arc<Enforcer>, runtime: &'a Runtime, runs: Vec<Watched>) -> Result<Self> {
        let mut pump = Self {
            enforcer,
            runtime,
            broker: None,
            kernel: None,
            events: None,
            runs,
            syncs: Vec::new(),
            selection: Selection::default(),
            regranted: Vec::new(),
            answers: Vec::new(),
            hook_fault: None,
            on_fault_logged: None,
            has_recovered: false,
            unacknowledged: None,
            next_tick: Instant::now(),
            removals: Vec::new(),
            is_done: false,
        };
        pump.start_broker()?;
        Ok(pump)
    }

    fn start_broker(&mut self) -> Result<()> {
        self.broker = None;
        self.syncs.clear();
        self.selection = Selection::default();
        self.regranted.clear();
        self.answers.clear();
        self.unacknowledged = None;
        for run in &mut self.runs {
            run.logged = false;
            run.told = Counters::default();
        }
        let welcome = BrokerInit {
            live: self.runs.iter().map(|run| run.record.id).collect(),
            credentials: broker::credentials(),
            settings: self.enforcer.settings.clone(),
            has_listeners: !self.runtime.network.is_empty(),
        };
        self.broker = Some(BrokerProcess::start(
            &self.enforcer.installation,
            &self.enforcer.home,
            self.enforcer.broker,
            self.runtime,
            &welcome,
        )?);
        Ok(())
    }

    pub(crate) fn run(mut self, inbox: &mpsc::Receiver<Notice>, stop: &SignalFd) -> Result<()> {
        loop {
            let _ = self.enforcer.wake.read();
            for notice in inbox.try_iter() {
                match notice {
                    Notice::Kernel(kernel, events) => (self.kernel, self.events) = (Some(kernel), Some(events)),
                    Notice::Started(run) => self.runs.push(run),
                    Notice::Regranted(record) => {
                        self.regranted.push((record.id, record.grants.clone()));
                        self.runs
                            .iter_mut()
                            .filter(|run| run.record.id == record.id)
                            .for_each(|run| run.record = Arc::clone(&record));
                    }
                    Notice::Answered(number, result) => self.answers.push((number, result)),
                    Notice::Unholdable(id) => self.kill(id),
                    Notice::HooksUnreliable(reason, on_logged) => {
                        self.hook_fault = Some(reason);
                        self.on_fault_logged = Some(on_logged);
                    }
                    Notice::HooksReliable => {
                        self.hook_fault = None;
                        self.has_recovered = true;
                    }
                }
            }
            self.end_orphans();
            let tick = Instant::now() >= self.next_tick;
            if tick {
                self.runs.iter_mut().for_each(Watched::end_if_overdue);
            }
            if tick && self.broker.is_none() {
                self.next_tick = Instant::now() + TICK;
                if let Err(error) = self.start_broker() {
                    tracing::error!("{error}");
                }
            }
            if self.unacknowledged.is_none() && self.broker.is_some() {
                self.send_batch(tick);
            } else if self.unacknowledged.as_ref().is_some_and(|batch| batch.is_stalled) && !self.answers.is_empty() {
                let (regranted, answers) = (std::mem::take(&mut self.regranted), std::mem::take(&mut self.answers));
                self.send(&Batch { regranted, answers, purpose: Purpose::Answers, ..Batch::default() });
            }
            if !self.wait(stop)? {
                break;
            }
        }
        self.send(&Batch { purpose: Purpose::Stop, ..Batch::default() });
        for removal in self.removals {
            let _ = removal.join();
        }
        Ok(())
    }

    /// Sleeps until something happens, and takes note of it. Returns false when it is time to stop.
    fn wait(&mut self, stop: &SignalFd) -> Result<bool> {
        let idle = self.unacknowledged.is_none() && self.broker.is_some();
        let line = self.broker.as_ref().map(|broker| broker.line.as_fd());
        let ring = self.events.as_ref().filter(|_| idle).map(|events| events.ring.as_fd());
        let workers = self.runs.iter().filter_map(|run| run.worker.as_ref()).map(|worker| worker.as_fd());
        let fds = [stop.as_fd()].into_iter().chain(line).chain(workers).chain(ring).chain([self.enforcer.wake.as_fd()]);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // The next tick is not set while a batch is with the broker, but runs can still become overdue.
        let until_tick = self.next_tick.saturating_duration_since(Instant::now()) + Duration::from_millis(1);
        let timeout = if self.unacknowledged.is_some() { TICK } else { until_tick };
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::NONE);
        wire::retry(|| poll(&mut fds, timeout)).context("cannot wait for events")?;

        let ready: Vec<_> = fds.iter().map(|fd| fd.any() != Some(false)).collect();
        let mut ready = ready.into_iter();
        if ready.next() == Some(true) {
            return Ok(false);
        }
        let broker_spoke = line.is_some() && ready.next() == Some(true);
        for (run, _) in self.runs.iter_mut().filter(|run| run.worker.is_some()).zip(ready).filter(|(_, ended)| *ended) {
            run.reap();
        }
        if broker_spoke {
            self.hear_broker();
        }
        Ok(!self.is_done)
    }

    fn kill(&mut self, id: RunId) {
        self.runs.iter_mut().filter(|run| run.record.id == id).for_each(|run| run.kill(Reason::Killed));
    }

    /// A child ends by itself when its caller does, unless the line between them was passed on.
    fn end_orphans(&mut self) {
        let is_alive = |id| self.runs.iter().any(|run| run.record.id == id && run.worker.is_some());
        let orphans = self
            .runs
            .iter()
            .filter(|run| run.worker.is_some() && run.record.parent_id().is_some_and(|parent| !is_alive(parent)));
        for id in orphans.map(|run| run.record.id).collect::<Vec<_>>() {
            self.kill(id);
        }
    }

    fn ring_end(&self) -> u64 {
        self.events.as_ref().map_or(0, |events| events.ring.end())
    }

    fn hear_broker(&mut self) {
        *lock(&self.enforcer.broker_heard) = Instant::now();
        match self.broker.as_ref().map(BrokerProcess::receive) {
            Some(Ok(FromBroker::Logged)) => self.acknowledge(),
            Some(Ok(FromBroker::Stalled(why))) => {
                self.unacknowledged.iter_mut().for_each(|batch| batch.is_stalled = true);
                for launch in self.runs.iter_mut().filter_map(|run| run.on_logged.take()) {
                    let _ = launch.send(Err(why.clone()));
                }
            }
            Some(Ok(FromBroker::Idle)) => self.stop_if_idle(),
            Some(Ok(FromBroker::Sync { number, run })) => {
                self.syncs.push(Sync { number, run, position: self.ring_end() });
            }
            Some(Ok(FromBroker::Pause { run: id, paused })) => {
                self.runs.iter_mut().filter(|run| run.record.id == id).for_each(|run| run.set_paused(paused));
            }
            Some(Ok(FromBroker::Kill(id))) => self.kill(id),
            Some(Ok(FromBroker::Regrant { number, run, change })) => {
                let enforcer = Arc::clone(self.enforcer);
                let work = move || {
                    enforcer.notify(Notice::Answered(
                        number,
                        grants::change(&enforcer, run, change).map_err(|error| error.to_string()),
                    ));
                };
                if let Err(error) = std::thread::Builder::new().spawn(work) {
                    self.answers.push((number, Err(format!("cannot start a thread: {error}"))));
                }
            }
            Some(Ok(FromBroker::Admit(admit))) => {
                if let Some(Err(error)) =
                    self.kernel.as_ref().map(|kernel| gateway::admit(self.enforcer, kernel, &admit))
                {
                    tracing::warn!("{error}");
                }
            }
            _ => self.lose_broker(),
        }
    }

    fn stop_if_idle(&mut self) {
        let requests = lock(&self.enforcer.requests);
        self.is_done = Arc::strong_count(&requests) == 1 && lock(&self.enforcer.live).is_empty();
        if self.is_done {
            tracing::info!("exiting, since there is nothing to do");
            // No caller is accepted from here on.
            std::mem::forget(requests);
        }
        (self.broker, self.unacknowledged, self.next_tick) = (None, None, Instant::now());
    }

    fn lose_broker(&mut self) {
        tracing::warn!("the broker stopped; starting another");
        self.broker = None;
        self.unacknowledged = None;
    }

    fn acknowledge(&mut self) {
        let Some(batch) = self.unacknowledged.take() else { return };
        if let Some((events, position)) = self.events.as_mut().zip(batch.position) {
            events.ring.free(position);
        }
        for run in self.runs.iter_mut().filter(|run| batch.started.contains(&run.record.id)) {
            run.logged = true;
            let _ = run.on_logged.take().map(|launch| launch.send(Ok(())));
        }
        if batch.has_new_fault
            && let Some(watchdog) = self.on_fault_logged.take()
        {
            let _ = watchdog.send(());
        }
        let ended = self.runs.iter().filter(|run| batch.ended.contains(&run.record.id));
        let engines = ended.filter(|run| run.record.is_engine() && !run.ending(self.enforcer).has_never_begun());
        let driven: Vec<_> = engines.filter_map(|engine| engine.record.parent_id()).collect();
        for run in &mut self.runs {
            run.has_run_an_engine |= driven.contains(&run.record.id);
        }
        self.removals.retain(|removal| !removal.is_finished());
        for run in self.runs.extract_if(.., |run| batch.ended.contains(&run.record.id)) {
            // Removing a table waits for the kernel, and other runs' events should not.
            let (enforcer, kernel) = (Arc::clone(self.enforcer), self.kernel.clone());
            match std::thread::Builder::new().spawn(move || run.remove(&enforcer, kernel.as_deref())) {
                Ok(removal) => self.removals.push(removal),
                Err(error) => tracing::warn!("cannot remove a run until the next start: {error}"),
            }
        }
    }

    fn send_batch(&mut self, tick: bool) {
        let unlogged = self.runs.iter().filter(|run| !run.logged);
        let started: Vec<_> =
            unlogged.clone().take(MAX_STARTS_IN_A_BATCH).map(|run| RunRecord::clone(&run.record)).collect();
        // The broker drops the events of a run that it does not know.
        let all_started = started.len() == unlogged.count();
        let has_new_fault = all_started && self.on_fault_logged.is_some();
        let hook_fault = self.hook_fault.clone().map(|reason| HookFault { reason, is_new: has_new_fault });
        let mut batch = Batch { started, hook_fault, ..Batch::default() };
        let position = if all_started { self.add_news(&mut batch, tick) } else { None };
        if batch.started.is_empty()
            && batch.events.is_empty()
            && batch.tallies.is_empty()
            && batch.ended.is_empty()
            && batch.regranted.is_empty()
            && batch.answers.is_empty()
            && !has_new_fault
            && !self.has_recovered
        {
            // The ring may have held only records that the kernel discarded.
            if let Some((events, position)) = self.events.as_mut().zip(position) {
                events.ring.free(position);
            }
            return;
        }
        let started = batch.started.iter().map(|record| record.id).collect();
        let ended = batch.ended.iter().map(|(id, _)| *id).collect();
        self.unacknowledged = Some(Unacknowledged { position, started, ended, has_new_fault, is_stalled: false });
        self.has_recovered = false;
        self.send(&batch);
    }

    fn send(&mut self, batch: &Batch) {
        if self.broker.as_ref().is_some_and(|broker| wire::send(&broker.line, batch).is_err()) {
            self.lose_broker();
        }
    }

    /// Adds events, and then whatever was waiting for them. Returns how far the ring was read.
    fn add_news(&mut self, batch: &mut Batch, tick: bool) -> Option<u64> {
        let end = self.ring_end();
        (batch.regranted, batch.answers) = (std::mem::take(&mut self.regranted), std::mem::take(&mut self.answers));
        // A run's end is told after those of its children.
        let parents: Vec<_> = self.runs.iter().filter_map(|run| run.record.parent_id()).collect();
        for run in self.runs.iter_mut().filter(|run| run.worker.is_none()) {
            // While the ring cannot be read, a run must stay known, or its last events would belong to nobody.
            if run.record.tier == Tier::Bpf && self.events.is_none() {
                continue;
            }
            run.ended_at.get_or_insert(end);
        }
        let is_awaited =
            |run: &&Watched| run.ended_at.is_some() || self.syncs.iter().any(|sync| sync.run == Some(run.record.id));
        let awaited = self.runs.iter().filter(is_awaited).filter_map(|run| run.record.cgroup_id).collect();
        let position = self.events.as_mut().map(|events| {
            batch.ring = events.identity;
            self.selection.fill(&mut events.ring, &awaited, batch)
        });
        // A run with no cgroup has nothing in the ring.
        let is_told = |cgroup: Option<u64>, mark| cgroup.is_none() || self.selection.has_reached(cgroup, mark);
        let cgroup_of = |id| self.runs.iter().find(|run| run.record.id == id).and_then(|run| run.record.cgroup_id);
        let is_answered = |sync: &mut Sync| match sync.run {
            Some(id) => is_told(cgroup_of(id), sync.position),
            None => self.selection.has_reached(None, sync.position),
        };
        let mut asked = Vec::new();
        for sync in self.syncs.extract_if(.., is_answered) {
            batch.answers.push((sync.number, Ok(())));
            asked.push(sync.run);
        }
        for run in &mut self.runs {
            let id = run.record.id;
            let ended = run.ended_at.is_some_and(|mark| is_told(run.record.cgroup_id, mark)) && !parents.contains(&id);
            if (tick || ended || asked.contains(&Some(id)) || asked.contains(&None))
                && let Some(tally) = run.tally(self.kernel.as_deref()).filter(|tally| *tally != run.told)
            {
                run.told.clone_from(&tally);
                batch.tallies.push((id, tally));
            }
            if ended {
                batch.ended.push((id, run.ending(self.enforcer)));
            }
        }
        if tick {
            self.next_tick = Instant::now() + TICK;
            self.kernel.iter().for_each(|kernel| kernel.tidy());
            // Loading and compiling take far more than is kept, and each start forks this process.
            memory::trim_heap();
        }
        position
    }
}
