//! Starts a run. [`start`] has the steps in order, and `agsh_sandbox::enter` has the worker's side of them.
//!
//! No program of a run starts until the run is confined and its start is in the log.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use agsh_base::error::{Context as _, Error, Result};
use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_bpf::{Cgroup, Kernel};
use agsh_ipc::account::Account;
use agsh_ipc::capacity::Capacity;
use agsh_ipc::helper::Helper;
use agsh_ipc::launch::{Launch, Reply, SILENCE_TIMEOUT, Started};
use agsh_ipc::limit::DefaultLimits;
use agsh_ipc::rules::Rules;
use agsh_ipc::run::{Gateway, RunId, RunRecord, Tier};
use agsh_ipc::setup::{GatewayFds, Prepared, Setup, WorkerFds};
use agsh_policy::{Grant, Mounts, SealedManifest, ToolServer};
use agsh_sys::peer::{Peer, ProcessId};
use agsh_sys::{clock, wire};
use serde::de::DeserializeOwned;

use crate::children::ParentLink;
use crate::notice::Notice;
use crate::replies::{NotStarted, Response, check_caller_waits};
use crate::state::Enforcer;
use crate::watched_run::WatchedRun;
use crate::{admission, gateway, grants, live_runs, runtime};

/// How long a run waits for its start to be logged by a broker that is busy but still responds.
const LOG_TIMEOUT: Duration = Duration::from_mins(1);

/// A request's connection, and the process that made it.
pub(crate) struct Caller<'a> {
    pub peer: Peer,
    pub connection: &'a UnixStream,
    /// The same connection, which the event loop keeps in order to report the run's end.
    pub shared: &'a Arc<Mutex<UnixStream>>,
}

/// Starts a run, and then the sandboxes of its engine and its local servers. Each response carries the caller's socket
/// to a worker.
///
/// If one of those cannot start, the socket to the first run's worker is dropped, which ends that run.
pub(crate) fn start_all_sandboxes(
    enforcer: &Enforcer,
    caller: &Caller<'_>,
    mut launch: Launch,
    parent: Option<ParentLink>,
) -> Result<Vec<Response>, NotStarted> {
    let has_engine = launch.is_engine && launch.sealed.engine.is_some();
    let servers: Vec<_> = launch.sealed.server_rights.keys().cloned().collect();
    let parts: Vec<_> = has_engine.then_some(None).into_iter().chain(servers.iter().cloned().map(Some)).collect();
    // All are counted now. Otherwise each retry would start a run only to find that its engine has no room.
    admission::check_run_count(&lock(&enforcer.live), caller.peer.uid, 1 + parts.len())?;

    // The command runs in the engine, so the engine is the one that gets the pty.
    let terminal = has_engine && std::mem::take(&mut launch.terminal);
    let (started, control) = start(enforcer, caller, launch, parent)?;
    let id = started.run;
    let mut responses =
        vec![Response::with_socket(Reply::Started(Started { has_engine, servers, ..started }), control)];
    for server in parts {
        let ended = || Error::new("the run ended before all its sandboxes had started");
        let run = enforcer.record(id).ok_or_else(ended)?;
        let (sealed, command) = match &server {
            Some(name) => (run.sealed.for_server(name), run.sealed.servers.get(name).map(ToolServer::command)),
            None => (run.sealed.for_engine(), Some(run.command.as_slice())),
        };
        let part = Launch {
            sealed: sealed.ok_or_else(ended)?,
            tier: run.tier,
            command: command.unwrap_or_default().into(),
            scope: run.scope.clone(),
            agent: run.agent.clone(),
            terminal: terminal && server.is_none(),
            is_engine: false,
        };
        let (started, control) = start(enforcer, caller, part, Some(ParentLink::of_part(run, server)))?;
        responses.push(Response::with_socket(Reply::Started(started), control));
    }
    Ok(responses)
}

/// Starts one run. Returns the reply for the caller, and the caller's end of its socket to the worker.
fn start(
    enforcer: &Enforcer,
    caller: &Caller<'_>,
    mut launch: Launch,
    parent: Option<ParentLink>,
) -> Result<(Started, UnixStream), NotStarted> {
    let peer = &caller.peer;
    let (callers_end, control) = UnixStream::pair().context("cannot create a socket pair")?;

    // 1. Check the request, and apply the host's policy to its manifest.
    let user = admission::check_launch(enforcer, peer, &mut launch, parent.as_ref().map(|parent| parent.origin.run))?;
    let Launch { sealed, tier, command, scope, agent, terminal, is_engine } = launch;
    let kernel = match tier {
        Tier::Bpf => Some(enforcer.reliable_kernel()?),
        Tier::Landlock => None,
    };

    // 2. Create the run's directory, its cgroup and its gateway.
    let id = RunId::random().context("cannot name the run")?;
    let mut guard = LaunchGuard { home: &enforcer.home, id, bpf: None, worker: None, is_handed_over: false };
    let (listener, ending) = runtime::create_run(&enforcer.home, id)?;
    // The Landlock tier's limit on processes can count those of the user that are outside the container.
    let capacity = if tier == Tier::Bpf { Capacity::of_host()?.within_container() } else { Capacity::of_host()? };
    let mut default_limits = DefaultLimits::default();
    if let Some(kernel) = kernel {
        let cgroup = kernel.create_cgroup(id)?;
        let bpf = guard.bpf.insert(BpfSandbox { kernel, cgroup });
        default_limits = bpf.kernel.limit(&bpf.cgroup, &sealed.limits, capacity)?;
    }
    let bpf = guard.bpf.as_ref();
    let (gateway, gateway_fds) = open_gateway(&enforcer.home, id, bpf, &sealed)?.unzip();

    // 3. Have the worker forked, and let it build the sandbox.
    let worker = enforcer.zygote.start_worker(&enforcer.installation, bpf.map(|bpf| &bpf.cgroup))?;
    let worker = &*guard.worker.insert(worker);
    let setup = Setup {
        run: id,
        account: Account::of(peer),
        rules: Rules::of(&sealed)?,
        private: sealed.private.clone(),
        kept: sealed.kept.clone(),
        capacity,
        tier,
        filters_user_namespaces: bpf.is_some_and(|bpf| !bpf.kernel.denies_user_namespaces),
        terminal,
        gateway: gateway.as_ref().map(|gateway| gateway.address),
        trust_file: (!sealed.http.is_empty()).then(|| id.trust_files(&enforcer.home).pem),
    };
    let parent_fds = parent.as_ref().map(|parent| parent.open_fds(&enforcer.home)).transpose()?;
    send_setup(worker, &setup, WorkerFds { control, listener, ending, parent: parent_fds, gateway: gateway_fds })?;
    let (Prepared { mountinfo, not_enforced }, private_directories) = receive_report(worker)?;
    admission::check_description_size(&sealed, setup.rules.packed_bytes(), &not_enforced)?;

    // 4. Compile the run's table for the mounts that the worker has, and install it.
    if let Some(BpfSandbox { kernel, cgroup }) = bpf {
        let mounts = Mounts::parse(&mountinfo).map_err(Error::wrap)?;
        let compiled = enforcer.automata.compile(&sealed, &mounts).map_err(Error::wrap)?;
        if !sealed.switches.is_empty() {
            let parent = parent.as_ref().and_then(ParentLink::cgroup_id);
            lock(&kernel.switches).add(cgroup.id, parent, sealed.switches.len())?;
        }
        kernel.confine(cgroup.id, &compiled)?;
    }

    // 5. Record the run, and hand it to the event loop.
    let child_manifest = if parent.is_some() { Some((Box::new(sealed.clone()), tier)) } else { None };
    let record = RunRecord {
        version: RunRecord::VERSION,
        id,
        uid: peer.uid,
        user: user.name,
        tier,
        attachment: bpf.map(|bpf| bpf.kernel.attachment),
        cgroup_id: bpf.map(|bpf| bpf.cgroup.id),
        worker: ProcessId::of(worker.pid.as_raw())?,
        caller: peer.process,
        lends_engine: !is_engine && !command.is_empty(),
        command,
        scope,
        agent,
        sealed,
        mountinfo,
        not_enforced: not_enforced.clone(),
        started_unix_nano: clock::now_unix_nano(),
        parent: parent.as_ref().map(|parent| parent.origin),
        grants: Vec::new(),
        gateway: gateway.clone(),
        default_limits,
        added_floor: Vec::new(),
        server: parent.as_ref().and_then(|parent| parent.server.clone()),
        last_serial: 0,
    };
    let logged = register(enforcer, caller, record, private_directories, parent)?;
    guard.is_handed_over = true;

    // 6. Release the worker once the start is in the log. A failure here closes the worker's socket, so the worker
    // exits and the event loop cleans up.
    wait_until_logged(enforcer, &logged)?;
    wire::send(&worker.socket, &()).context("cannot release the worker")?;
    receive_report::<()>(worker)?;
    Ok((
        Started { run: id, not_enforced, gateway, child_manifest, has_engine: false, servers: Vec::new() },
        callers_end,
    ))
}

/// The kernel objects of a run of the bpf tier.
struct BpfSandbox {
    kernel: Arc<Kernel>,
    cgroup: Cgroup,
}

/// Undoes a launch that fails before the event loop has taken the run over.
struct LaunchGuard<'a> {
    home: &'a Home,
    id: RunId,
    bpf: Option<BpfSandbox>,
    worker: Option<Helper>,
    is_handed_over: bool,
}

impl Drop for LaunchGuard<'_> {
    fn drop(&mut self) {
        if self.is_handed_over {
            return;
        }
        if let Some(worker) = self.worker.take() {
            worker.discard();
        }
        if let Some(bpf) = &self.bpf
            && let Err(error) = bpf.kernel.remove(&bpf.cgroup)
        {
            tracing::warn!("{error}");
        }
        runtime::remove_run(self.home, self.id);
    }
}

/// Opens the run's gateway. Every run of the bpf tier has one, as its resolver. A run of the Landlock tier has one
/// only if it needs a proxy.
fn open_gateway(
    home: &Home,
    id: RunId,
    bpf: Option<&BpfSandbox>,
    sealed: &SealedManifest,
) -> Result<Option<(Gateway, GatewayFds)>> {
    let (gateway, sockets) = match bpf {
        Some(bpf) => gateway::open_reserved(&bpf.kernel, bpf.cgroup.id)?,
        None if !sealed.http.is_empty() || sealed.model.is_some() => gateway::open_with_password()?,
        None => return Ok(None),
    };
    let listener = runtime::listen(&id.gateway_socket(home), 0o666)?;
    Ok(Some((gateway, GatewayFds { listener, sockets })))
}

/// Sends the worker its instructions and its descriptors, and closes this process's copies of those.
fn send_setup(worker: &Helper, setup: &Setup, fds: WorkerFds) -> Result<()> {
    let (layout, fds) = fds.flatten();
    let borrowed: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
    wire::send_with(&worker.socket, &(setup, layout), &borrowed).context("cannot instruct the worker")
}

/// Receives the result of one of the worker's steps, and the descriptors that come with it.
fn receive_report<T: DeserializeOwned>(worker: &Helper) -> Result<(T, Vec<OwnedFd>)> {
    let (report, fds) = wire::receive_with::<Result<T, String>>(&worker.socket)
        .context("the worker ended while the sandbox was being built; a limit of the manifest may be too low for it")?;
    Ok((report.map_err(Error::new)?, fds))
}

/// Stores the run's record, adds it to the live runs, and hands it to the event loop. The event loop reports on the
/// returned channel whether the start is in the log.
fn register(
    enforcer: &Enforcer,
    caller: &Caller<'_>,
    mut record: RunRecord,
    private_directories: Vec<OwnedFd>,
    parent: Option<ParentLink>,
) -> Result<mpsc::Receiver<Result<(), String>>, NotStarted> {
    // A child must not go live while its parent's grants are changing, or a revocation would miss it.
    let user = enforcer.user_state(caller.peer.uid);
    let _grants_guard = if parent.is_some() { Some(lock(&user.grants_lock)) } else { None };
    check_caller_waits(caller.connection)?;
    if let Some(parent) = parent {
        parent.check_again(enforcer)?;
        if let Some(rights) = parent.borrowed {
            let now = clock::since_boot_nanos();
            record.grants.push(Grant {
                id: record.id.to_string(),
                requested: rights,
                since_nanos: now,
                until_nanos: u64::MAX,
                from_parent: true,
                revoked: false,
                serial: 0,
            });
            grants::check_newest_grant(enforcer, &mut record, now)?;
            grants::install_tables(enforcer, &record)?;
        }
    }
    runtime::write_record(&enforcer.home, &record)?;

    let record = Arc::new(record);
    let mut live = lock(&enforcer.live);
    // Other runs may have started since this launch was first counted.
    admission::check_run_count(&live, caller.peer.uid, 1)?;
    live_runs::charge_child(&live, &record, &enforcer.home)?;
    live.insert(record.id, Arc::clone(&record));
    drop(live);

    let (on_logged, logged) = mpsc::channel();
    let run = WatchedRun::new(record, &enforcer.home, private_directories, Arc::clone(caller.shared), on_logged);
    enforcer.notify(Notice::Started(run));
    Ok(logged)
}

/// Waits until the run's start is in the log. Gives up once the broker has sent nothing for [`SILENCE_TIMEOUT`], or
/// after [`LOG_TIMEOUT`] in all.
fn wait_until_logged(enforcer: &Enforcer, logged: &mpsc::Receiver<Result<(), String>>) -> Result<(), NotStarted> {
    let began = Instant::now();
    let mut timeout = SILENCE_TIMEOUT;
    loop {
        match logged.recv_timeout(timeout) {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(why)) => return Err(NotStarted::Refused(format!("the run was not started: {why}"))),
            Err(mpsc::RecvTimeoutError::Disconnected) => {
                return Err(NotStarted::Unavailable("agsh's services stopped before the run started".into()));
            }
            Err(mpsc::RecvTimeoutError::Timeout) => {}
        }
        timeout = SILENCE_TIMEOUT.saturating_sub(lock(&enforcer.last_broker_message).elapsed());
        if timeout.is_zero() {
            return Err(NotStarted::BrokerSilent);
        }
        if began.elapsed() >= LOG_TIMEOUT {
            let seconds = LOG_TIMEOUT.as_secs();
            return Err(NotStarted::Unavailable(format!("the broker has not logged the run's start in {seconds} s")));
        }
    }
}
