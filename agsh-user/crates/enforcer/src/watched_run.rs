//! The event loop's state for one run, from its start until it has been cleaned up.

use std::fs::File;
use std::os::fd::{AsFd as _, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_bpf::Kernel;
use agsh_common::layers::SwitchState;
use agsh_ipc::batch::{Counters, Thrown};
use agsh_ipc::ending::{Ending, Reason, record_ending};
use agsh_ipc::launch::Reply;
use agsh_ipc::limit::Limit;
use agsh_ipc::run::{RunRecord, Tier};
use agsh_sys::process::PidFd;
use agsh_sys::wire;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::Signal;
use nix::sys::statvfs::fstatvfs;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use zerocopy::{FromZeros as _, IntoBytes as _};

use crate::live_runs::{self, LiveRuns};
use crate::{pause, runtime};

/// How long the connection of an ended run is kept for its caller to hang up.
const HANGUP_MILLIS: u16 = 500;

pub(crate) struct WatchedRun {
    pub record: Arc<RunRecord>,
    /// A pidfd of the worker. It is `None` once the worker has ended, and with it every process of the run.
    pub worker: Option<PidFd>,
    /// The end of the ring buffer at a time after the worker ended. All of the run's events lie before it.
    pub end_position: Option<u64>,
    /// Tells the launch that the start is in the log, or why it cannot be. Until then the run starts no program.
    pub on_logged: Option<mpsc::Sender<Result<(), String>>>,
    /// Whether the current broker has acknowledged the run's start.
    pub is_logged: bool,
    /// Whether the run's engine got a command. The run then counts as having run, even if it got none itself.
    pub has_run_an_engine: bool,
    /// The counters that the current broker was last sent.
    pub sent_counters: Counters,
    /// A bit for each switch that the current broker knows to be thrown.
    pub sent_switches: u8,
    /// The connection of the request that started the run. The request's thread holds the lock until it has replied.
    caller: Option<Arc<Mutex<UnixStream>>>,
    /// Why the enforcer killed the run, if it did.
    kill_reason: Option<Reason>,
    ending_file: PathBuf,
    /// Descriptors of the run's tmpfs mounts. An adopted run has none.
    private_directories: Vec<OwnedFd>,
    has_filled_a_directory: bool,
}

impl WatchedRun {
    pub(crate) fn new(
        record: Arc<RunRecord>,
        home: &Home,
        private_directories: Vec<OwnedFd>,
        caller: Arc<Mutex<UnixStream>>,
        on_logged: mpsc::Sender<Result<(), String>>,
    ) -> Self {
        Self { caller: Some(caller), on_logged: Some(on_logged), private_directories, ..Self::adopt(record, home) }
    }

    /// Takes over a run that earlier services started.
    pub(crate) fn adopt(record: Arc<RunRecord>, home: &Home) -> Self {
        let worker = record.worker.open();
        Self {
            ending_file: runtime::ending_file(home, record.id),
            record,
            worker,
            end_position: None,
            on_logged: None,
            is_logged: false,
            has_run_an_engine: false,
            sent_counters: Counters::default(),
            sent_switches: 0,
            caller: None,
            kill_reason: None,
            private_directories: Vec::new(),
            has_filled_a_directory: false,
        }
    }

    /// Kills the run if it is well past `limits.wall_time`. The worker enforces that limit itself, but the run's user
    /// can stop or stall the worker from outside the run.
    pub(crate) fn kill_if_overdue(&mut self) {
        // The worker's age includes the time that it took to build the sandbox, which the limit does not count.
        const GRACE_SECONDS: u64 = 15;
        let limit = self.record.sealed.limits.wall_time_secs;
        if limit.is_some_and(|limit| self.record.worker.age_seconds() > limit.saturating_add(GRACE_SECONDS)) {
            self.kill(Reason::WallTime);
        }
    }

    pub(crate) fn kill(&mut self, reason: Reason) {
        if self.kill_reason.is_none() {
            self.kill_reason = Some(reason);
            // The ending is recorded before the signal is sent, so that the run's children can see why their callers
            // are gone.
            if let Ok(file) = File::options().append(true).open(&self.ending_file) {
                record_ending(&file, Ending { reason, exit_code: None });
            }
        }
        // The kernel kills a PID namespace with its first process. The Landlock tier has none, so its worker is asked
        // to kill the run's processes itself, and is woken in case it is stopped.
        let signal = if self.record.tier == Tier::Bpf { Signal::SIGKILL } else { Signal::SIGTERM };
        if let Some(worker) = &self.worker {
            let _ = worker.signal(signal).and_then(|()| worker.signal(Signal::SIGCONT));
        }
    }

    /// Pauses or resumes the run. A run that the log shows as paused must not go on, so one that cannot be paused is
    /// killed.
    pub(crate) fn set_paused(&mut self, paused: bool) {
        if let Err(error) = pause::set(&self.record, paused) {
            tracing::error!("{error}");
            if paused {
                self.kill(Reason::Killed);
            }
        }
    }

    /// Notes the end of the worker, and reaps it if it is this process's child.
    pub(crate) fn reap(&mut self) {
        if let Some(worker) = self.worker.take() {
            let _ = waitid(Id::PIDFd(worker.as_fd()), WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG);
        }
    }

    /// Returns the run's counters if they differ from those that were last sent, and marks them as sent.
    pub(crate) fn take_changed_counters(&mut self, kernel: Option<&Kernel>) -> Option<Counters> {
        let counters = self.read_counters(kernel)?;
        if counters == self.sent_counters {
            return None;
        }
        self.sent_counters.clone_from(&counters);
        Some(counters)
    }

    /// Returns the run's own switches that are thrown and were not sent yet, and marks them as sent.
    pub(crate) fn take_thrown_switches(&mut self, kernel: &Kernel) -> Vec<Thrown> {
        /// How many milliseconds to wait for the hook that is just writing down the cause.
        const MAX_WAITS: usize = 20;
        let mut thrown = Vec::new();
        let Some(cgroup_id) = self.record.cgroup_id else { return thrown };
        let sent = self.sent_switches;
        for index in (0..self.record.sealed.switches.len()).filter(|index| sent >> index & 1 == 0) {
            let read = || lock(&kernel.switches).own(cgroup_id, index);
            if read().is_none_or(|state| state.is_thrown == 0) {
                continue;
            }
            let described = (0..MAX_WAITS).find_map(|waits| {
                std::thread::sleep(Duration::from_millis(waits.min(1) as u64));
                read().filter(|state| state.is_described != 0)
            });
            // The kernel copies the state in no particular order, so only a later copy is sure to have the whole cause.
            let state = described.and_then(|_| read()).unwrap_or_else(SwitchState::new_zeroed);
            let name = state.name.get(..state.record.name_len.into()).unwrap_or_default();
            thrown.push(Thrown { run: self.record.id, index, cause: [state.record.as_bytes(), name].concat().into() });
            self.sent_switches |= 1 << index;
        }
        thrown
    }

    fn read_counters(&mut self, kernel: Option<&Kernel>) -> Option<Counters> {
        let mut counters = Counters::default();
        if let Some(cgroup_id) = self.record.cgroup_id {
            let kernel = kernel?;
            let state = kernel.state(cgroup_id)?;
            let limits = kernel.cgroup(self.record.id).ok()?.limits_hit();
            counters = Counters { lost_denied: state.lost_denied, lost_allowed: state.lost_allowed, limits };
        }
        // A tmpfs does not count the writes that it refuses, so this limit is noticed only if a check finds it full.
        let is_full =
            |directory| fstatvfs(directory).is_ok_and(|room| room.blocks_free() == 0 || room.files_free() == 0);
        self.has_filled_a_directory |= self.private_directories.iter().any(is_full);
        if self.has_filled_a_directory {
            counters.limits.insert(Limit::PrivateDirectory, 1);
        }
        Some(counters)
    }

    /// Returns how the run ended.
    pub(crate) fn ending(&self, home: &Home) -> Ending {
        let reason = self.kill_reason.unwrap_or(Reason::Unknown);
        let own = runtime::read_ending(home, self.record.id).unwrap_or(Ending { reason, exit_code: None });
        // An engine or a server shares its parent's caller and time limit, so one that was killed gets its parent's
        // ending.
        if self.record.is_part_of_parent()
            && own.reason == Reason::Killed
            && let Some(parent) = self.record.parent_id()
            && let Some(parents_ending) = runtime::read_ending(home, parent)
            && parents_ending.reason != Reason::Unknown
        {
            return parents_ending;
        }
        own
    }

    /// Cleans up after the run, and tells its caller. The record is removed after the cgroup, so that if the services
    /// die halfway, the next ones finish the job.
    pub(crate) fn remove(self, home: &Home, live: &Mutex<LiveRuns>, kernel: Option<&Kernel>) {
        // Closing the last descriptor of a tmpfs frees its files.
        drop(self.private_directories);
        if let Some(kernel) = kernel
            && let Ok(cgroup) = kernel.cgroup(self.record.id)
            && let Err(error) = kernel.remove(&cgroup)
        {
            tracing::warn!("{error}");
        }
        let ending = runtime::read_ending(home, self.record.id);
        runtime::remove_run(home, self.record.id);
        let mut live = lock(live);
        // The refund comes after the record is removed, so that later services cannot refund the child again.
        if ending.is_some_and(Ending::never_started)
            && !self.has_run_an_engine
            && let Err(error) = live_runs::refund_child(&live, &self.record, home)
        {
            tracing::warn!("{error}");
        }
        live.remove(&self.record.id);
        drop(live);
        if let Some(caller) = self.caller {
            let _ = wire::send(&lock(&caller), &Reply::Ended);
            // The caller leaves a descriptor in the socket that is slow to close, so that it need not wait for that.
            if let Some(connection) = Arc::into_inner(caller) {
                let _ = poll(&mut [PollFd::new(lock(&connection).as_fd(), PollFlags::empty())], HANGUP_MILLIS);
            }
        }
    }
}
