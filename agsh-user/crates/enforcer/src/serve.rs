//! Starts the enforcer and the broker, and runs them until they are stopped.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::Instant;

use agsh_base::error::{Context as _, Result};
use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_ipc::installation::Installation;
use agsh_ipc::privileges;
use agsh_ipc::run::Tier;
use agsh_ipc::settings::{Network, Settings};
use agsh_policy::AutomatonCache;
use agsh_sys::{activation, memory};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::stat::{Mode, umask};
use nix::unistd::geteuid;

use crate::broker_account::BrokerAccount;
use crate::event_loop::EventLoop;
use crate::runtime::{self, Runtime};
use crate::state::Enforcer;
use crate::watchdog::Watchdog;
use crate::watched_run::WatchedRun;
use crate::zygote::Zygote;
use crate::{grants, hook_faults, host_watch, requests};

/// Runs the services until SIGTERM or SIGINT, or until they are idle. Runs go on without them, and stay confined. With
/// `on_demand`, nothing is loaded into the kernel until a run of the bpf tier needs it.
pub(crate) fn serve(home: Home, on_demand: bool, network: Network, mut settings: Settings) -> Result<()> {
    let inherited = activation::inherited();
    // Without socket activation nothing would start the services again, so they never exit when idle.
    if inherited.is_empty() {
        settings.idle_seconds = None;
    }
    memory::share_heap();
    let stop: SigSet = [Signal::SIGTERM, Signal::SIGINT].into_iter().collect();
    stop.thread_block().context("cannot block signals")?;
    let stop = SignalFd::with_flags(&stop, SfdFlags::SFD_CLOEXEC).context("cannot watch for signals")?;
    umask(Mode::from_bits_truncate(0o022));
    // Each run takes a few descriptors here and in the broker.
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE).context("cannot read the limit on descriptors")?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit).context("cannot raise the limit on descriptors")?;

    privileges::require_basic()?;
    let installation = Installation::open()?;
    let broker = BrokerAccount::choose()?;
    let runtime = Runtime::claim(&home, broker, network, inherited)?;
    runtime::make_export_directories(&settings, broker)?;
    let mut records = runtime::read_records(&home);
    // The broker must learn of a parent before its children, so the records are sorted by depth.
    let parents: BTreeMap<_, _> = records.iter().map(|record| (record.id, record.parent_id())).collect();
    records.sort_by_key(|record| std::iter::successors(record.parent_id(), |parent| *parents.get(parent)?).count());
    let (notices, inbox) = mpsc::channel();
    let enforcer = Arc::new(Enforcer {
        watchdog: Watchdog::new(&home),
        home,
        installation,
        settings,
        broker,
        requests: Mutex::default(),
        ready: OnceLock::new(),
        last_broker_message: Mutex::new(Instant::now()),
        kernel: Mutex::new(None),
        automata: AutomatonCache::default(),
        zygote: Zygote::default(),
        live: Mutex::new(records.iter().map(|record| (record.id, Arc::clone(record))).collect()),
        users: Mutex::default(),
        notices,
        wake: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .context("cannot create an eventfd")?,
    });
    for listener in [&runtime.launch, &runtime.spawn] {
        let listener = listener.try_clone().context("cannot share a socket")?;
        let enforcer = Arc::clone(&enforcer);
        std::thread::Builder::new()
            .spawn(move || requests::accept(&enforcer, &listener))
            .context("cannot start a thread")?;
    }
    if geteuid().is_root() {
        hook_faults::start(&enforcer)?;
    }
    if !on_demand || records.iter().any(|record| record.tier == Tier::Bpf) {
        enforcer.load_kernel_or_log();
    }
    grants::finish_interrupted_changes(&enforcer);
    host_watch::start(&enforcer)?;

    let adopted = records.into_iter().map(|record| WatchedRun::adopt(record, &enforcer.home)).collect();
    let event_loop = EventLoop::start(&enforcer, &runtime, adopted)?;
    let _ = enforcer.ready.set(());
    runtime.network.log_addresses();
    tracing::info!("ready at {}", enforcer.home.runtime.display());
    activation::notify_ready().context("cannot tell systemd")?;
    event_loop.run(&inbox, &stop)?;

    if let Some(kernel) = &*lock(&enforcer.kernel) {
        kernel.unload_if_unused();
    }
    Ok(())
}
