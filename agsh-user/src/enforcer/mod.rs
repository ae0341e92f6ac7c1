//! The enforcer: the only code that runs as root. It loads the kernel programs, starts runs, and
//! hands what happens to the broker. Started by another user, it offers only the Landlock tier.

mod answer;
mod broker;
pub mod cage;
mod caller_view;
mod capacity;
mod children;
pub mod deputy;
mod gateway;
mod grants;
pub mod kernel;
mod launch;
pub mod listeners;
pub mod messages;
pub mod nursery;
mod pause;
mod process;
mod pump;
mod runtime;
mod selection;
mod warrants;
mod watchdog;
mod watched;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::Instant;

use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::stat::{Mode, umask};
use nix::unistd::geteuid;

use self::broker::Account;
pub use self::children::{seal, seal_child};
use self::kernel::Kernel;
use self::kernel::refusal::Refusal;
use self::listeners::Network;
use self::messages::{Attachment, Check, RunId, RunRecord, Tier};
use self::nursery::Nursery;
use self::pump::{Notice, Pump};
use self::runtime::Runtime;
use self::watchdog::Watchdog;
use self::watched::Watched;
use crate::error::{Doing as _, Error, Result, lock};
use crate::home::Home;
use crate::policy::Memo;
use crate::settings::Settings;
use crate::sys::activation;

/// What the enforcer's threads share.
struct Enforcer {
    home: Home,
    settings: Settings,
    broker: Account,
    /// Each request that is being served holds a copy.
    requests: Mutex<Arc<()>>,
    /// Requests are accepted from the start, so that their callers hear of the enforcer, and are served once this is set.
    ready: OnceLock<()>,
    /// When a broker last said anything.
    broker_heard: Mutex<Instant>,
    kernel: Mutex<Option<Arc<Kernel>>>,
    watchdog: Watchdog,
    automata: Memo,
    nursery: Nursery,
    live: Mutex<BTreeMap<RunId, Arc<RunRecord>>>,
    turns: Mutex<BTreeMap<u32, Arc<Turns>>>,
    notices: mpsc::Sender<Notice>,
    wake: EventFd,
}

/// Slow work that one user's runs do in turn. No other user waits for it.
#[derive(Default)]
struct Turns {
    /// Held while a run's grants change, or a child that may rest on them goes live.
    granting: Mutex<()>,
    /// Held while a child's manifest is sealed. It has the times at which that lately began.
    sealing: Mutex<Vec<Instant>>,
    /// Each live deputy holds a copy.
    deputies: Arc<()>,
}

impl Enforcer {
    fn turns(&self, uid: u32) -> Arc<Turns> {
        Arc::clone(lock(&self.turns).entry(uid).or_default())
    }

    /// The kernel programs, if they can be relied on now.
    fn reliable_kernel(&self) -> Result<Arc<Kernel>, Refusal> {
        let kernel = self.kernel()?;
        self.watchdog.check()?;
        Ok(kernel)
    }

    /// The kernel programs, loaded on first use. A failure is not remembered, so that a host that was
    /// mended works without a restart.
    fn kernel(&self) -> Result<Arc<Kernel>, Refusal> {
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
        crate::sys::memory::release_code();
        let kernel = Arc::new(kernel);
        self.notify(Notice::Kernel(Arc::clone(&kernel), events));
        Ok(Arc::clone(slot.insert(kernel)))
    }

    /// For callers that have nobody to pass a refusal on to.
    fn load_kernel(&self) {
        if let Err(refusal) = self.kernel() {
            tracing::error!("refusing runs of the bpf tier: {}", Error::from(refusal));
        }
    }

    fn record(&self, id: RunId) -> Option<Arc<RunRecord>> {
        lock(&self.live).get(&id).cloned()
    }

    fn notify(&self, notice: Notice) {
        // Both fail only once the pump has stopped, and the process with it.
        let _ = self.notices.send(notice);
        let _ = self.wake.write(1);
    }
}

/// Runs the services until SIGTERM or SIGINT. Runs go on without them, and stay confined. With
/// `on_demand`, nothing is loaded into the kernel until a run of the bpf tier needs it.
pub fn serve(home: Home, on_demand: bool, network: Network, mut settings: Settings) -> Result<()> {
    let inherited = activation::inherited();
    // Otherwise nothing would start them again.
    settings.idle_seconds.take_if(|_| inherited.is_empty());
    crate::sys::wipe::start();
    crate::sys::memory::share_heap();
    let stop: SigSet = [Signal::SIGTERM, Signal::SIGINT].into_iter().collect();
    stop.thread_block().doing("block signals")?;
    let stop = SignalFd::with_flags(&stop, SfdFlags::SFD_CLOEXEC).doing("watch for signals")?;
    umask(Mode::from_bits_truncate(0o022));
    // Each run takes a few descriptors here and in the broker.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).doing("read the limit on descriptors")?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most).doing("raise the limit on descriptors")?;

    let broker = Account::choose()?;
    let runtime = Runtime::claim(&home, broker, network, inherited)?;
    runtime::make_export_directories(&settings, broker)?;
    let mut records = runtime::read_records(&home);
    // The broker must hear of a parent before its children.
    let parents: BTreeMap<_, _> = records.iter().map(|record| (record.id, record.parent_id())).collect();
    records.sort_by_key(|record| std::iter::successors(record.parent_id(), |parent| *parents.get(parent)?).count());
    let (notices, inbox) = mpsc::channel();
    let enforcer = Arc::new(Enforcer {
        watchdog: Watchdog::new(&home),
        home,
        settings,
        broker,
        requests: Mutex::default(),
        ready: OnceLock::new(),
        broker_heard: Mutex::new(Instant::now()),
        kernel: Mutex::new(None),
        automata: Memo::default(),
        nursery: Nursery::default(),
        live: Mutex::new(records.iter().map(|record| (record.id, Arc::clone(record))).collect()),
        turns: Mutex::default(),
        notices,
        wake: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).doing("create an eventfd")?,
    });
    for listener in [&runtime.launch, &runtime.spawn] {
        let (listener, shared) = (listener.try_clone().doing("share a socket")?, Arc::clone(&enforcer));
        std::thread::Builder::new().spawn(move || launch::accept(&shared, &listener)).doing("start a thread")?;
    }
    if geteuid().is_root() {
        watchdog::start(&enforcer)?;
    }
    if !on_demand || records.iter().any(|record| record.tier == Tier::Bpf) {
        enforcer.load_kernel();
    }
    grants::finish_changes(&enforcer);

    let adopted = records.into_iter().map(|record| Watched::adopt(record, &enforcer.home)).collect();
    let pump = Pump::start(&enforcer, &runtime, adopted)?;
    let _ = enforcer.ready.set(());
    runtime.network.announce();
    tracing::info!("ready at {}", enforcer.home.runtime.display());
    activation::announce_ready().doing("tell systemd")?;
    pump.run(&inbox, &stop)?;

    if let Some(kernel) = &*lock(&enforcer.kernel) {
        kernel.retire();
    }
    Ok(())
}
