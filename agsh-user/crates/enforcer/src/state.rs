//! What the enforcer's threads share.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::Instant;

use agsh_base::binary::Binary;
use agsh_base::error::{Error, Result};
use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_bpf::Kernel;
use agsh_ipc::account;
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
use crate::event_loop::Notice;
use crate::watchdog::Watchdog;
use crate::zygote::Zygote;

/// What the enforcer's threads share.
pub(crate) struct Enforcer {
    pub home: Home,
    pub installation: Installation,
    pub settings: Settings,
    pub broker: BrokerAccount,
    /// Each request that is being served holds a copy.
    pub requests: Mutex<Arc<()>>,
    /// Requests are accepted from the start, so that their callers hear of the enforcer, and are served once this is set.
    pub ready: OnceLock<()>,
    /// When a broker last said anything.
    pub broker_heard: Mutex<Instant>,
    pub kernel: Mutex<Option<Arc<Kernel>>>,
    pub watchdog: Watchdog,
    pub automata: AutomatonCache,
    pub zygote: Zygote,
    pub live: Mutex<BTreeMap<RunId, Arc<RunRecord>>>,
    pub turns: Mutex<BTreeMap<u32, Arc<Turns>>>,
    pub notices: mpsc::Sender<Notice>,
    pub wake: EventFd,
}

/// Slow work that one user's runs do in turn. No other user waits for it.
#[derive(Default)]
pub(crate) struct Turns {
    /// Held while a run's grants change, or a child that may rest on them goes live.
    pub granting: Mutex<()>,
    /// Held while a child's manifest is sealed. It has the times at which that lately began.
    pub sealing: Mutex<Vec<Instant>>,
    /// Each live deputy holds a copy.
    pub deputies: Arc<()>,
}

impl Enforcer {
    /// Starts `agsh internal JOB`, which becomes `account` before it reads anything.
    pub(crate) fn start_user_helper(&self, job: &str, account: &account::Account) -> Result<Helper> {
        let arguments = [vec!["internal".into(), job.into()], account.to_arguments()].concat();
        helper::start(&self.installation.program(Binary::Cli), Binary::Cli, &arguments, None)
    }

    pub(crate) fn turns(&self, uid: u32) -> Arc<Turns> {
        Arc::clone(lock(&self.turns).entry(uid).or_default())
    }

    /// The kernel programs, if they can be relied on now.
    pub(crate) fn reliable_kernel(&self) -> Result<Arc<Kernel>, Refusal> {
        let kernel = self.kernel()?;
        self.watchdog.check()?;
        Ok(kernel)
    }

    /// The kernel programs, loaded on first use. A failure is not remembered, so that a host that was
    /// mended works without a restart.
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
        // The probe could not run while the cgroup of all runs is frozen.
        self.watchdog.check()?;
        let (kernel, events) = Kernel::start(&self.home)?;
        if kernel.attachment == Attachment::SecurityFunctions {
            self.watchdog.follow(&self.home)?;
        }
        let live: Vec<_> = lock(&self.live).values().filter_map(|record| record.cgroup_id).collect();
        if let Err(error) = kernel.sweep(&live) {
            tracing::warn!("{error}");
        }
        let kernel = Arc::new(kernel);
        self.notify(Notice::Kernel(Arc::clone(&kernel), events));
        Ok(Arc::clone(slot.insert(kernel)))
    }

    /// For callers that have nobody to pass a refusal on to.
    pub(crate) fn load_kernel(&self) {
        if let Err(refusal) = self.kernel() {
            tracing::error!("refusing runs of the bpf tier: {}", Error::from(refusal));
        }
    }

    pub(crate) fn record(&self, id: RunId) -> Option<Arc<RunRecord>> {
        lock(&self.live).get(&id).cloned()
    }

    pub(crate) fn notify(&self, notice: Notice) {
        // Both fail only once the pump has stopped, and the process with it.
        let _ = self.notices.send(notice);
        let _ = self.wake.write(1);
    }
}
