//! The enforcer's main thread. It keeps a broker running, sends it batches, carries out its requests, and notices when
//! runs end.

use std::os::fd::AsFd as _;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use agsh_base::error::{Context as _, Result};
use agsh_base::sync::lock;
use agsh_bpf::Kernel;
use agsh_ipc::batch::{Batch, BatchKind, BrokerInit, Change, FromBroker};
use agsh_ipc::run::RunId;
use agsh_sys::{memory, wire};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signalfd::SignalFd;

use crate::batches::{self, Batches};
use crate::broker::{self, BrokerProcess};
use crate::notice::Notice;
use crate::runtime::Runtime;
use crate::signer::Signer;
use crate::state::Enforcer;
use crate::supervise::Supervisor;
use crate::watched_run::WatchedRun;
use crate::{gateway, grants};

/// How often counters and time limits are checked without a request, and how soon a failed broker is restarted.
const TICK: Duration = Duration::from_secs(1);

pub(crate) struct EventLoop<'a> {
    enforcer: &'a Arc<Enforcer>,
    runtime: &'a Runtime,
    /// `None` from the time that a broker fails until the next has started.
    broker: Option<BrokerProcess>,
    /// `None` until the BPF programs are loaded.
    kernel: Option<Arc<Kernel>>,
    supervisor: Supervisor,
    batches: Batches,
    signer: Signer,
    next_tick: Instant,
    should_stop: bool,
}

impl<'a> EventLoop<'a> {
    /// Starts the first broker. `runs` are the runs that earlier services left.
    pub(crate) fn start(enforcer: &'a Arc<Enforcer>, runtime: &'a Runtime, runs: Vec<WatchedRun>) -> Result<Self> {
        let mut event_loop = Self {
            enforcer,
            runtime,
            broker: None,
            kernel: None,
            supervisor: Supervisor::new(runs),
            batches: Batches::default(),
            signer: Signer::open(&enforcer.home, enforcer.settings.retention),
            next_tick: Instant::now(),
            should_stop: false,
        };
        event_loop.start_broker()?;
        Ok(event_loop)
    }

    /// Runs until a signal arrives on `stop`, or until the services are idle.
    pub(crate) fn run(mut self, notices: &mpsc::Receiver<Notice>, stop: &SignalFd) -> Result<()> {
        while !self.should_stop {
            // The eventfd is cleared before the channel is drained, so that no notice is left without a wake-up.
            let _ = self.enforcer.wake.read();
            for notice in notices.try_iter() {
                self.handle_notice(notice);
            }
            self.supervisor.kill_orphans();

            let is_tick = Instant::now() >= self.next_tick;
            if is_tick {
                self.supervisor.kill_overdue();
            }
            if is_tick && self.broker.is_none() {
                self.next_tick = Instant::now() + TICK;
                if let Err(error) = self.start_broker() {
                    tracing::error!("{error}");
                }
            }

            if self.can_send_batch() {
                self.send_next_batch(is_tick);
            } else if let Some(answers) = self.batches.answers_while_stalled() {
                self.send(&answers);
            }
            self.wait(stop)?;
        }
        self.send(&Batch { kind: BatchKind::Stop, ..Batch::default() });
        self.supervisor.wait_for_removals();
        Ok(())
    }

    fn handle_notice(&mut self, notice: Notice) {
        match notice {
            Notice::KernelLoaded(kernel, events) => {
                self.kernel = Some(kernel);
                self.batches.set_ring(events);
            }
            Notice::Started(run) => self.supervisor.runs.push(run),
            Notice::Refused(refused) => self.batches.refusals.add(refused),
            Notice::GrantsChanged(record) => {
                self.batches.add_grant_change(&record);
                if let Some(run) = self.supervisor.get_mut(record.id) {
                    run.record = record;
                }
            }
            Notice::Answered(number, result) => self.batches.add_answer(number, result),
            Notice::Kill(id) => self.supervisor.kill(id),
            Notice::HooksUnreliable(reason, on_logged) => self.batches.begin_hook_fault(reason, on_logged),
            Notice::HooksReliable => self.batches.end_hook_fault(),
        }
    }

    fn start_broker(&mut self) -> Result<()> {
        let enforcer = self.enforcer;
        self.batches.reset_for_new_broker(&mut self.supervisor.runs);
        // The last broker may have died before it logged this, and the next signature will name it.
        self.batches.signed.clone_from(&self.signer.last);
        let init = BrokerInit {
            live: self.supervisor.runs.iter().map(|run| run.record.id).collect(),
            credentials: broker::read_credentials(),
            settings: enforcer.settings.clone(),
            has_listeners: !self.runtime.network.is_empty(),
        };
        let broker =
            BrokerProcess::start(&enforcer.installation, &enforcer.home, enforcer.broker, self.runtime, &init)?;
        self.broker = Some(broker);
        Ok(())
    }

    fn can_send_batch(&self) -> bool {
        self.broker.is_some() && !self.batches.awaits_acknowledgement()
    }

    fn send_next_batch(&mut self, is_tick: bool) {
        // A batch that is full of starts has no counters, so the tick stays due for a later one.
        let is_tick = is_tick && batches::all_starts_fit(&self.supervisor.runs);
        let batch = self.batches.build(&mut self.supervisor.runs, self.kernel.as_deref(), &self.enforcer.home, is_tick);
        if is_tick {
            self.next_tick = Instant::now() + TICK;
            if let Some(kernel) = &self.kernel {
                kernel.do_periodic_work();
            }
            // Loading programs and compiling tables use far more memory than they keep.
            memory::trim_heap();
        }
        if let Some(batch) = batch {
            self.send(&batch);
        }
    }

    fn send(&mut self, batch: &Batch) {
        let Some(broker) = &self.broker else { return };
        if wire::send(&broker.socket, batch).is_err() {
            self.discard_failed_broker();
        }
    }

    /// Sleeps until there is something to do, and handles a stop signal, exited workers and a message of the broker's.
    fn wait(&mut self, stop: &SignalFd) -> Result<()> {
        let mut fds = vec![stop.as_fd()];
        if let Some(broker) = &self.broker {
            fds.push(broker.socket.as_fd());
        }
        fds.extend(self.supervisor.worker_fds());
        // The ring buffer and the eventfd only end the sleep. The next turn of the loop reads them.
        let mut hold = Duration::MAX;
        if self.can_send_batch()
            && let Some((left, ring)) = self.batches.next_events()
        {
            hold = left;
            fds.push(ring);
        }
        fds.push(self.enforcer.wake.as_fd());

        // `next_tick` does not advance while a batch is unacknowledged, but runs can still become overdue.
        let timeout = if self.batches.awaits_acknowledgement() {
            TICK
        } else {
            self.next_tick.saturating_duration_since(Instant::now()).min(hold) + Duration::from_millis(1)
        };
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::NONE);
        let mut fds: Vec<_> = fds.into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        wire::retry(|| poll(&mut fds, timeout)).context("cannot wait for events")?;

        // The results are taken in the order in which the descriptors were added.
        let ready: Vec<_> = fds.iter().map(|fd| fd.any() != Some(false)).collect();
        let mut ready = ready.into_iter();
        if ready.next() == Some(true) {
            self.should_stop = true;
            return Ok(());
        }
        let has_message = self.broker.is_some() && ready.next() == Some(true);
        self.supervisor.reap(ready);
        if has_message {
            self.receive_from_broker();
        }
        Ok(())
    }

    fn receive_from_broker(&mut self) {
        let Some(broker) = &self.broker else { return };
        *lock(&self.enforcer.last_broker_message) = Instant::now();
        match broker.receive() {
            Ok(message) => self.handle_message(message),
            Err(_) => self.discard_failed_broker(),
        }
    }

    fn handle_message(&mut self, message: FromBroker) {
        match message {
            FromBroker::Logged => {
                let ended = self.batches.acknowledge(&mut self.supervisor.runs);
                self.supervisor.remove(&ended, self.enforcer, self.kernel.as_ref());
            }
            FromBroker::Stalled(reason) => {
                self.batches.mark_stalled();
                self.supervisor.fail_waiting_launches(&reason);
            }
            FromBroker::Idle => self.stop_if_idle(),
            FromBroker::Sync { number, run } => self.batches.add_sync(number, run),
            FromBroker::Pause { run, paused } => {
                if let Some(run) = self.supervisor.get_mut(run) {
                    run.set_paused(paused);
                }
            }
            FromBroker::Kill(run) => self.supervisor.kill(run),
            FromBroker::Regrant { number, run, change } => self.change_grants(number, run, change),
            FromBroker::SignHead { number, .. } if self.batches.signed.is_some() => {
                self.batches.add_answer(number, Err("the last signature is not in the log yet".into()));
            }
            FromBroker::SignHead { number, head, is_pruned } => {
                let signed = self.signer.sign_head(head, is_pruned).map(|signed| self.batches.signed = Some(signed));
                self.batches.add_answer(number, signed.map(|()| String::new()).map_err(|error| error.to_string()));
            }
            FromBroker::SignStatement { number, statement } => {
                self.batches
                    .add_answer(number, self.signer.sign_statement(&statement).map_err(|error| error.to_string()));
            }
            FromBroker::AllowAddresses(request) => {
                if let Some(kernel) = &self.kernel
                    && let Err(error) = gateway::allow_addresses(self.enforcer, kernel, &request)
                {
                    tracing::warn!("{error}");
                }
            }
        }
    }

    /// Changes a run's grants on a thread of its own, since that compiles tables and waits for the kernel.
    fn change_grants(&mut self, number: u64, run: RunId, change: Change) {
        let enforcer = Arc::clone(self.enforcer);
        let work = move || {
            let result =
                grants::change(&enforcer, run, change).map(|()| String::new()).map_err(|error| error.to_string());
            enforcer.notify(Notice::Answered(number, result));
        };
        if let Err(error) = std::thread::Builder::new().spawn(work) {
            self.batches.add_answer(number, Err(format!("cannot start a thread: {error}")));
        }
    }

    /// Stops the services after the broker has gone idle, unless a request or a run has appeared meanwhile. In that
    /// case a new broker is started at once, since the idle one takes no further batch.
    fn stop_if_idle(&mut self) {
        let requests = lock(&self.enforcer.requests);
        self.should_stop = Arc::strong_count(&requests) == 1 && lock(&self.enforcer.live).is_empty();
        if self.should_stop {
            tracing::info!("exiting, since there is nothing to do");
            // The lock is never released, so that no further connection is accepted.
            std::mem::forget(requests);
        }
        self.broker = None;
        self.batches.abandon_batch();
        self.next_tick = Instant::now();
    }

    fn discard_failed_broker(&mut self) {
        tracing::warn!("the broker stopped; starting another");
        self.broker = None;
        self.batches.abandon_batch();
    }
}
