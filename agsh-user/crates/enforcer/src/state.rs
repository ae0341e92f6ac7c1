//! The state that the enforcer's threads share.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::Instant;

use agsh_base::binary::Binary;
use agsh_base::error::{Error, Result};
use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_bpf::Kernel;
use agsh_ipc::account::Account;
use agsh_ipc::check::Check;
use agsh_ipc::helper::{self, Helper};
use agsh_ipc::installation::Installation;
use agsh_ipc::refusal::Refusal;
use agsh_ipc::run::{Attachment, RunId, RunRecord};
use agsh_ipc::settings::Settings;
use agsh_policy::AutomatonCache;
use nix::sys::eventfd::EventFd;
use nix::unistd::geteuid;

use crate::broker_account::BrokerAccount;
use crate::live_runs::LiveRuns;
use crate::notice::Notice;
use crate::watchdog::Watchdog;
use crate::zygote::Zygote;

pub(crate) struct Enforcer {
    pub home: Home,
    pub installation: Installation,
    pub settings: Settings,
    pub broker: BrokerAccount,
    /// Counts the requests that are being served: each holds a clone of the `Arc`. No connection is accepted while the
    /// mutex is locked.
    pub requests: Mutex<Arc<()>>,
    /// Set once the services have started. Requests are accepted before that, so that their callers get heartbeats, but
    /// are served only afterwards.
    pub ready: OnceLock<()>,
    /// When the last message from a broker arrived.
    pub last_broker_message: Mutex<Instant>,
    /// The BPF programs, once they are loaded.
    pub kernel: Mutex<Option<Arc<Kernel>>>,
    pub watchdog: Watchdog,
    pub automata: AutomatonCache,
    pub zygote: Zygote,
    pub live: Mutex<LiveRuns>,
    pub users: Mutex<BTreeMap<u32, Arc<UserState>>>,
    pub notices: mpsc::Sender<Notice>,
    /// Wakes the event loop after a notice has been sent.
    pub wake: EventFd,
}

/// The locks and counts of one user. Slow work is serialized for each user, so that no user waits for another.
#[derive(Default)]
pub(crate) struct UserState {
    /// Held while a run's grants change, and while a child that may depend on them goes live.
    pub grants_lock: Mutex<()>,
    /// When the sealing of each recent child began. It is locked while a child's manifest is sealed, and while a launch
    /// is stored.
    pub recent_seals: Mutex<Vec<Instant>>,
    /// Counts the user's live unattended launchers: there is a clone of the `Arc` for each.
    pub launchers: Arc<()>,
}

impl Enforcer {
    /// Starts `agsh internal JOB`, which becomes `account` before it reads anything.
    pub(crate) fn start_user_helper(&self, job: &str, account: &Account) -> Result<Helper> {
        let mut arguments = vec!["internal".into(), job.into()];
        arguments.extend(account.to_arguments());
        helper::start(&self.installation.program(Binary::Cli), Binary::Cli, &arguments, None)
    }

    pub(crate) fn user_state(&self, uid: u32) -> Arc<UserState> {
        Arc::clone(lock(&self.users).entry(uid).or_default())
    }

    /// Works like [`Self::kernel`], but fails while the hooks cannot be relied on.
    pub(crate) fn reliable_kernel(&self) -> Result<Arc<Kernel>, Refusal> {
        let kernel = self.kernel()?;
        self.watchdog.check()?;
        Ok(kernel)
    }

    /// Returns the BPF programs, and loads them on first use. A failure is not cached, so a host that has been fixed
    /// works without a restart.
    pub(crate) fn kernel(&self) -> Result<Arc<Kernel>, Refusal> {
        if !geteuid().is_root() {
            let detail = "these services run without root, so they offer only `--enforcement landlock`";
            return Err(
                Check::failed("services", detail, "for the bpf tier, start them with `sudo agsh daemon`").into()
            );
        }
        let mut slot = lock(&self.kernel);
        if let Some(kernel) = &*slot {
            return Ok(Arc::clone(kernel));
        }
        // During a fault the parent cgroup is frozen, so the self-test's probe could not run.
        self.watchdog.check()?;
        let (kernel, events) = agsh_bpf::start(&self.home)?;
        if kernel.attachment == Attachment::SecurityFunctions {
            self.watchdog.watch_pinned(&self.home)?;
        }
        let live: Vec<_> = lock(&self.live).values().filter_map(|record| record.cgroup_id).collect();
        if let Err(error) = kernel.remove_stale(&live) {
            tracing::warn!("{error}");
        }
        let kernel = Arc::new(kernel);
        self.notify(Notice::KernelLoaded(Arc::clone(&kernel), events));
        Ok(Arc::clone(slot.insert(kernel)))
    }

    /// Loads the BPF programs, and logs a failure. This is for threads that have no caller to report it to.
    pub(crate) fn load_kernel_or_log(&self) {
        if let Err(refusal) = self.kernel() {
            tracing::error!("refusing runs of the bpf tier: {}", Error::from(refusal));
        }
    }

    pub(crate) fn record(&self, id: RunId) -> Option<Arc<RunRecord>> {
        lock(&self.live).get(&id).cloned()
    }

    pub(crate) fn notify(&self, notice: Notice) {
        // These fail only after the event loop has stopped, when the process is exiting.
        let _ = self.notices.send(notice);
        let _ = self.wake.write(1);
    }
}
