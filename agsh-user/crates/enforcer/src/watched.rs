//! A run, from its start until nothing of it is left.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};

use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_bpf::Kernel;
use agsh_ipc::batch::Counters;
use agsh_ipc::ending::{Ending, Reason, record_ending};
use agsh_ipc::launch::Reply;
use agsh_ipc::limit::Limit;
use agsh_ipc::run::{RunRecord, Tier};
use agsh_sys::process::PidFd;
use agsh_sys::wire;
use nix::sys::signal::Signal;
use nix::sys::statvfs::fstatvfs;
use nix::sys::wait::{Id, WaitPidFlag, waitid};

use crate::state::Enforcer;
use crate::{children, pause, runtime};

pub(crate) struct Watched {
    pub record: Arc<RunRecord>,
    /// `None` once the worker has ended, and with it every process of the run.
    pub worker: Option<PidFd>,
    /// Where the ring buffer ended at that time. The run's last event lies before it.
    pub ended_at: Option<u64>,
    /// Told once the start is in the log, or why it cannot be. Until then the run starts no program.
    pub on_logged: Option<mpsc::Sender<Result<(), String>>>,
    /// Whether the present broker has acknowledged the start.
    pub logged: bool,
    /// Its engine was given a command, whether or not the run itself was.
    pub has_run_an_engine: bool,
    /// The last tally that the present broker was sent.
    pub told: Counters,
    /// The connection that launched it. The launch holds the lock until it has answered.
    caller: Option<Arc<Mutex<UnixStream>>>,
    /// Why the enforcer killed it, if it did.
    killed: Option<Reason>,
    ending_file: PathBuf,
    /// Its tmpfs mounts. Services that adopt a run do not have them.
    private_directories: Vec<OwnedFd>,
    has_filled_a_directory: bool,
}

impl Watched {
    pub(crate) fn new(
        record: Arc<RunRecord>,
        home: &Home,
        private_directories: Vec<OwnedFd>,
        caller: Arc<Mutex<UnixStream>>,
        on_logged: mpsc::Sender<Result<(), String>>,
    ) -> Self {
        Self { caller: Some(caller), on_logged: Some(on_logged), private_directories, ..Self::adopt(record, home) }
    }

    /// A run that earlier services started.
    pub(crate) fn adopt(record: Arc<RunRecord>, home: &Home) -> Self {
        let worker = record.worker.open();
        Self {
            ending_file: runtime::ending_file(home, record.id),
            record,
            worker,
            ended_at: None,
            on_logged: None,
            logged: false,
            has_run_an_engine: false,
            told: Counters::default(),
            caller: None,
            killed: None,
            private_directories: Vec::new(),
            has_filled_a_directory: false,
        }
    }

    /// The worker keeps the time limit, but the run's user can stop or stall it from outside the run.
    pub(crate) fn end_if_overdue(&mut self) {
        // The age includes the time that building the cage took, which the limit does not.
        const GRACE_SECONDS: u64 = 15;
        let limit = self.record.sealed.limits.wall_time_secs;
        if limit.is_some_and(|limit| self.record.worker.age_seconds() > limit.saturating_add(GRACE_SECONDS)) {
            self.kill(Reason::WallTime);
        }
    }

    pub(crate) fn kill(&mut self, reason: Reason) {
        if self.killed.is_none() {
            self.killed = Some(reason);
            // Before the signal, so that its children know why their callers are gone.
            if let Ok(file) = File::options().append(true).open(&self.ending_file) {
                record_ending(&file, Ending { reason, exit_code: None });
            }
        }
        // The kernel ends a PID namespace with its first process. Without one, the worker must do that itself.
        let signal = if self.record.tier == Tier::Bpf { Signal::SIGKILL } else { Signal::SIGTERM };
        if let Some(worker) = &self.worker {
            let _ = worker.signal(signal).and_then(|()| worker.signal(Signal::SIGCONT));
        }
    }

    /// A run that the log says is paused must not go on, so one that cannot be paused is killed.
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
            let _ = waitid(Id::PIDFd(std::os::fd::AsFd::as_fd(&worker)), WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG);
        }
    }

    pub(crate) fn tally(&mut self, kernel: Option<&Kernel>) -> Option<Counters> {
        let mut tally = Counters::default();
        if let Some(cgroup_id) = self.record.cgroup_id {
            let kernel = kernel?;
            let state = kernel.state(cgroup_id)?;
            let limits = kernel.cgroup(self.record.id).ok()?.limits_hit();
            tally = Counters { lost_denied: state.lost_denied, lost_allowed: state.lost_allowed, limits };
        }
        // A tmpfs does not count the writes that it refuses, so it has to be seen while it is full.
        let is_full =
            |directory| fstatvfs(directory).is_ok_and(|room| room.blocks_free() == 0 || room.files_free() == 0);
        self.has_filled_a_directory |= self.private_directories.iter().any(is_full);
        if self.has_filled_a_directory {
            tally.limits.insert(Limit::PrivateDirectory, 1);
        }
        Some(tally)
    }

    pub(crate) fn ending(&self, enforcer: &Enforcer) -> Ending {
        let reason = self.killed.unwrap_or(Reason::Unknown);
        let own = runtime::read_ending(&enforcer.home, self.record.id).unwrap_or(Ending { reason, exit_code: None });
        if self.record.is_engine() && own.reason == Reason::Killed {
            // An engine has the caller and the time limit of the run that it drives.
            let driven = self.record.parent_id().and_then(|parent| runtime::read_ending(&enforcer.home, parent));
            if let Some(driven) = driven.filter(|driven| driven.reason != Reason::Unknown) {
                return driven;
            }
        }
        own
    }

    /// The record goes last, so that services that die halfway leave the rest to the next ones.
    pub(crate) fn remove(self, enforcer: &Enforcer, kernel: Option<&Kernel>) {
        // This frees their files.
        drop(self.private_directories);
        if let Some((kernel, Ok(cgroup))) = kernel.map(|kernel| (kernel, kernel.cgroup(self.record.id)))
            && let Err(error) = kernel.remove(&cgroup)
        {
            tracing::warn!("{error}");
        }
        let ending = runtime::read_ending(&enforcer.home, self.record.id);
        runtime::remove_run(&enforcer.home, self.record.id);
        let mut live = lock(&enforcer.live);
        // After the record is gone, so that no later services refund it again.
        if ending.is_some_and(Ending::has_never_begun)
            && !self.has_run_an_engine
            && let Err(error) = children::refund(&live, &self.record, &enforcer.home)
        {
            tracing::warn!("{error}");
        }
        live.remove(&self.record.id);
        drop(live);
        if let Some(caller) = &self.caller {
            let _ = wire::send(&lock(caller), &Reply::Ended);
        }
    }
}
