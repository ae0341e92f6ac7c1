//! Takes requests on the launch socket, and starts runs.
//!
//! Whom a run belongs to comes from the kernel, on the caller's own connection. The manifest comes from
//! the caller, so it is checked against the host's floor and ceiling here.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use agsh_base::error::{Context as _, Error, Result};
use agsh_base::sync::lock;
use agsh_bpf::{Cgroup, Kernel, attachment, proof};
use agsh_common::run::MAX_RUNS;
use agsh_ipc::account::Account;
use agsh_ipc::capacity::Capacity;
use agsh_ipc::check::Check;
use agsh_ipc::helper::Helper;
use agsh_ipc::host_checks;
use agsh_ipc::launch::{Launch, MAX_COMMAND_BYTES, Reply, Request, SILENCE_TIMEOUT, Started, StoredLaunchAction};
use agsh_ipc::limit::DefaultLimits;
use agsh_ipc::refusal::Refusal;
use agsh_ipc::rules::Rules;
use agsh_ipc::run::{RunId, RunRecord, Tier};
use agsh_ipc::setup::{GatewayFds, Prepared, Setup, WorkerFds};
use agsh_policy::{Grant, Host, Mounts, SealedManifest};
use agsh_sys::peer::{Peer, ProcessId};
use agsh_sys::{clock, wire};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::{User, geteuid};

use crate::answer::{NotStarted, check_caller_waits, with_heartbeat};
use crate::children::{self, ParentLink};
use crate::event_loop::Notice;
use crate::state::Enforcer;
use crate::watched::Watched;
use crate::{caller_view, gateway, grants, runtime, stored_launches};

/// Leaves three quarters of the host's runs to other users.
const MAX_RUNS_OF_A_USER: usize = MAX_RUNS / 4;
/// Requests of one user that are served at once. Each holds a thread.
const MAX_REQUESTS_OF_A_USER: usize = 256;
/// A request, and so what a caller can make this process hold.
const MAX_REQUEST_BYTES: usize = 4 << 20;
/// The same from a run, which sends the text of a manifest and not a sealed one.
const MAX_SPAWN_BYTES: usize = 1 << 20;
/// The sealed manifest and what is not enforced of it. With the command, that must fit one event of the log.
const MAX_DESCRIPTION_BYTES: usize = 2 << 20;
/// A run's labels go into every one of its events.
const MAX_SCOPE_BYTES: usize = 4 << 10;
/// How long a caller may stall.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long a run waits for its start to be logged by a broker that is busy, and not silent.
const MAX_WAIT_FOR_THE_LOG: Duration = Duration::from_mins(1);

/// A request's connection, and who made it.
struct Caller<'a> {
    peer: Peer,
    connection: &'a UnixStream,
    /// The same connection, on which the run's end is told.
    shared: &'a Arc<Mutex<UnixStream>>,
}

pub(crate) fn accept(enforcer: &Arc<Enforcer>, listener: &UnixListener) {
    let mut users: BTreeMap<u32, Arc<()>> = BTreeMap::new();
    loop {
        // A caller is counted in the step that takes it, so one that comes as the services exit stays in the queue.
        let _ = poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
        let (in_hand, accepted) = {
            let requests = lock(&enforcer.requests);
            (Arc::clone(&requests), listener.accept())
        };
        let Ok((connection, _)) = accepted else {
            // Out of descriptors, most likely.
            std::thread::sleep(Duration::from_millis(100));
            continue;
        };
        let Ok(credentials) = getsockopt(&connection, sockopt::PeerCredentials) else { continue };
        users.retain(|_, requests| Arc::strong_count(requests) > 1);
        let request = Arc::clone(users.entry(credentials.uid()).or_default());
        if Arc::strong_count(&request) > MAX_REQUESTS_OF_A_USER + 1 {
            let _ = wire::send(&connection, &Reply::Full(format!("over {MAX_REQUESTS_OF_A_USER} requests at once")));
            continue;
        }
        let enforcer = Arc::clone(enforcer);
        // If there is no thread to be had, the caller sees its connection close.
        let _ = std::thread::Builder::new().spawn(move || {
            serve(&enforcer, &Arc::new(Mutex::new(connection)));
            drop((request, in_hand));
        });
    }
}

fn serve(enforcer: &Enforcer, shared: &Arc<Mutex<UnixStream>>) {
    let connection = lock(shared);
    let replies = with_heartbeat(&connection, || answer(enforcer, &connection, shared));
    for (reply, line) in replies.unwrap_or_else(|cause| vec![(cause.into(), None)]) {
        let _ = wire::send_with(&connection, &reply, line.as_ref().map(UnixStream::as_fd).as_slice());
    }
}

fn answer(
    enforcer: &Enforcer,
    connection: &UnixStream,
    shared: &Arc<Mutex<UnixStream>>,
) -> Result<Vec<(Reply, Option<UnixStream>)>, NotStarted> {
    connection
        .set_read_timeout(Some(PATIENCE))
        .and_then(|()| connection.set_write_timeout(Some(PATIENCE)))
        .context("cannot set a timeout")?;
    enforcer.ready.wait();
    let caller = Caller { peer: Peer::of(connection.as_fd())?, connection, shared };
    let peer = &caller.peer;
    let parent = lock(&enforcer.live).values().find(|run| run.uid == peer.uid && run.holds(peer)).cloned();
    if let Some(parent) = parent {
        // Before a word of it is read, so that other runs have no way to root's parser.
        children::may_spawn(&parent)?;
        let spawn = wire::receive_at_most(connection, MAX_SPAWN_BYTES).context("cannot read the request")?;
        check_caller_waits(connection)?;
        let (launch, descent) = children::prepare(enforcer, peer, parent, spawn)?;
        return start_with_engine(enforcer, &caller, launch, Some(descent));
    }
    if peer.sandbox_name().is_some() {
        return Err(Error::new("a process inside a run cannot start another").into());
    }
    let request = wire::receive_at_most(connection, MAX_REQUEST_BYTES).context("cannot read the request")?;
    // The broker has removed the trigger by then, whether or not it waits for this.
    if !matches!(request, Request::StoredLaunch { order: StoredLaunchAction::Drop, .. }) {
        check_caller_waits(connection)?;
    }
    match request {
        Request::Check => Ok(vec![(Reply::Checked(check(enforcer)), None)]),
        Request::Store(warrant) => {
            caller_view::check(peer, &warrant.launch.sealed)?;
            Ok(vec![(stored_launches::keep(enforcer, peer, *warrant)?, None)])
        }
        Request::StoredLaunch { uid, id, order } => Ok(vec![stored_launches::serve(enforcer, peer, uid, id, order)?]),
        Request::Launch(launch) => {
            caller_view::check(peer, &launch.sealed)?;
            start_with_engine(enforcer, &caller, *launch, None)
        }
    }
}

/// Each reply has the caller's line to a worker. A run whose engine cannot start loses that line, and so ends.
fn start_with_engine(
    enforcer: &Enforcer,
    caller: &Caller<'_>,
    mut launch: Launch,
    descent: Option<ParentLink>,
) -> Result<Vec<(Reply, Option<UnixStream>)>, NotStarted> {
    let has_engine = launch.is_engine && launch.sealed.for_engine().is_some();
    // Otherwise each try would start a run only to find that its engine has no room.
    check_room(&lock(&enforcer.live), &caller.peer, 1 + usize::from(has_engine))?;
    let terminal = has_engine && std::mem::take(&mut launch.terminal);
    let (started, control) = start(enforcer, caller, launch, descent)?;
    let run = enforcer.record(started.run).filter(|_| has_engine);
    let mut replies = vec![(Reply::Started(Started { has_engine, ..started }), Some(control))];
    if has_engine {
        let (sealed, run) = run
            .and_then(|run| Some((run.sealed.for_engine()?, run)))
            .ok_or_else(|| Error::new("the run ended before its engine started"))?;
        let (command, scope, agent) = (run.command.clone(), run.scope.clone(), run.agent.clone());
        let launch = Launch { sealed, tier: run.tier, command, scope, agent, terminal, is_engine: false };
        let (started, control) = start(enforcer, caller, launch, Some(ParentLink::of_engine(run)))?;
        replies.push((Reply::Started(started), Some(control)));
    }
    Ok(replies)
}

fn check(enforcer: &Enforcer) -> Vec<Check> {
    let mut checks = host_checks::checks();
    if checks.iter().any(|check| !check.ok) {
        return checks;
    }
    let proved = enforcer.reliable_kernel().and_then(|kernel| {
        let described = [kernel.describe_limits(Capacity::of_host()?), attachment::describe(kernel.attachment)];
        Ok(described.into_iter().chain(proof::prove(&kernel)?.checks))
    });
    match proved {
        Ok(more) => checks.extend(more),
        Err(Refusal(failures)) => {
            checks.retain(|check| failures.iter().all(|failure| failure.name != check.name));
            checks.extend(failures);
        }
    }
    checks
}

/// Checks the request, and returns the name of the run's user.
pub(crate) fn admit(enforcer: &Enforcer, peer: &Peer, launch: &mut Launch) -> Result<String> {
    let me = geteuid();
    if peer.uid == 0 || (me.is_root() && peer.uid == enforcer.broker.uid) {
        return Err(Error::new("a run is never root or the broker's user; name another with --user"));
    }
    if !me.is_root() && peer.uid != me.as_raw() {
        return Err(Error::new("these services run without root, and serve only their own user"));
    }
    if launch.command.iter().map(|word| word.len() + 1).sum::<usize>() > MAX_COMMAND_BYTES {
        return Err(Error::new(format!("the command is over {MAX_COMMAND_BYTES} bytes")));
    }
    if launch.scope.iter().map(|(key, value)| key.len() + value.len() + 1).sum::<usize>() > MAX_SCOPE_BYTES {
        return Err(Error::new(format!("the scope is over {MAX_SCOPE_BYTES} bytes")));
    }
    let (user, user_home) = account(peer.uid, &launch.sealed)?;
    let refused = Error::wrap;
    Host::load(&enforcer.home)
        .and_then(|host| host.admit(&mut launch.sealed, &user_home, &enforcer.home))
        .map_err(refused)?;
    Ok(user)
}

/// A user's name, and the home that the floor protects.
pub(crate) fn account(uid: u32, sealed: &SealedManifest) -> Result<(String, PathBuf)> {
    let user = User::from_uid(uid.into()).context("cannot look up the caller")?;
    Ok(user.map_or_else(|| (uid.to_string(), sealed.home.clone()), |user| (user.name, user.dir)))
}

fn check_room(live: &BTreeMap<RunId, Arc<RunRecord>>, peer: &Peer, new_runs: usize) -> Result<(), NotStarted> {
    let own = live.values().filter(|run| run.uid == peer.uid).count();
    if live.len() + new_runs > MAX_RUNS || own + new_runs > MAX_RUNS_OF_A_USER {
        return Err(NotStarted::Full(format!(
            "too many live runs: a user may have {MAX_RUNS_OF_A_USER}, and the host {MAX_RUNS}"
        )));
    }
    Ok(())
}

/// Undoes a launch that fails before the pump has taken the run over.
struct Launching<'a> {
    enforcer: &'a Enforcer,
    id: RunId,
    sandbox: Option<(Arc<Kernel>, Cgroup)>,
    helper: Option<Helper>,
    handed_over: bool,
}

impl Drop for Launching<'_> {
    fn drop(&mut self) {
        if self.handed_over {
            return;
        }
        if let Some(helper) = self.helper.take() {
            helper.discard();
        }
        if let Some(Err(error)) = self.sandbox.as_ref().map(|(kernel, cgroup)| kernel.remove(cgroup)) {
            tracing::warn!("{error}");
        }
        runtime::remove_run(&self.enforcer.home, self.id);
    }
}

fn start(
    enforcer: &Enforcer,
    caller: &Caller<'_>,
    mut launch: Launch,
    descent: Option<ParentLink>,
) -> Result<(Started, UnixStream), NotStarted> {
    let peer = &caller.peer;
    let (callers_end, control) = UnixStream::pair().context("cannot create a socket pair")?;
    let user = admit(enforcer, peer, &mut launch)?;
    let Launch { sealed, tier, command, scope, agent, terminal, is_engine } = launch;
    let kernel = (tier == Tier::Bpf).then(|| enforcer.reliable_kernel()).transpose()?;
    let id = RunId::random().context("cannot name the run")?;
    let mut launching = Launching { enforcer, id, sandbox: None, helper: None, handed_over: false };
    let (listener, ending) = runtime::create_run(&enforcer.home, id)?;
    let capacity = Capacity::of_host()?;
    let mut default_limits = DefaultLimits::default();
    if let Some(kernel) = kernel {
        let cgroup = kernel.create_cgroup(id)?;
        let (kernel, cgroup) = launching.sandbox.insert((kernel, cgroup));
        default_limits = kernel.limit(cgroup, &sealed.limits, capacity)?;
    }

    let (gateway, sockets) = match &launching.sandbox {
        Some((kernel, cgroup)) => Some(gateway::open_reserved(kernel, cgroup.id)?),
        None => (!sealed.http.is_empty() || sealed.model.is_some()).then(gateway::open_shared).transpose()?,
    }
    .unzip();

    let helper = &*launching.helper.insert(
        enforcer.zygote.start_worker(&enforcer.installation, launching.sandbox.as_ref().map(|(_, cgroup)| cgroup))?,
    );
    let setup = Setup {
        run: id,
        account: Account::of(peer),
        rules: Rules::of(&sealed)?,
        private: sealed.private.clone(),
        kept: sealed.kept.clone(),
        capacity,
        tier,
        filters_user_namespaces: launching.sandbox.as_ref().is_some_and(|(kernel, _)| !kernel.denies_user_namespaces),
        terminal,
        gateway: gateway.as_ref().map(|gateway| gateway.address),
    };
    let desk = gateway.as_ref().map(|_| runtime::listen(&id.gateway_socket(&enforcer.home), 0o666)).transpose()?;
    let (layout, fds) = WorkerFds {
        control,
        listener,
        ending,
        parent: descent.as_ref().map(|descent| descent.watch_parent(&enforcer.home)).transpose()?,
        gateway: desk.zip(sockets).map(|(listener, sockets)| GatewayFds { listener, sockets }),
    }
    .flatten();
    wire::send_with(&helper.socket, &(&setup, layout), &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>())
        .context("cannot instruct the worker")?;
    drop(fds);
    let (Prepared { mountinfo, not_enforced }, private_directories) = hear(helper)?;
    check_description(&sealed, setup.rules.packed_bytes(), &not_enforced)?;
    if let Some((kernel, cgroup)) = &launching.sandbox {
        let refused = Error::wrap;
        let mounts = Mounts::parse(&mountinfo).map_err(refused)?;
        let compiled = enforcer.automata.compile(&sealed, &mounts).map_err(refused)?;
        kernel.confine(cgroup.id, helper.pid, &compiled)?;
    }

    let settled = descent.is_some().then(|| (Box::new(sealed.clone()), tier));
    let record = RunRecord {
        parent: descent.as_ref().map(|descent| descent.lineage),
        lends_engine: !is_engine && !command.is_empty(),
        default_limits,
        grants: Vec::new(),
        version: RunRecord::VERSION,
        id,
        uid: peer.uid,
        user,
        tier,
        attachment: launching.sandbox.as_ref().map(|(kernel, _)| kernel.attachment),
        cgroup_id: launching.sandbox.as_ref().map(|(_, cgroup)| cgroup.id),
        worker: ProcessId::of(helper.pid.as_raw())?,
        caller: peer.process,
        command,
        scope,
        agent,
        sealed,
        mountinfo,
        not_enforced: not_enforced.clone(),
        started_unix_nano: clock::now_unix_nano(),
        gateway: gateway.clone(),
    };
    let logged = go_live(enforcer, caller, record, private_directories, descent)?;
    launching.handed_over = true;

    // From here on, a failure closes the worker's line. It then exits, and the pump ends the run.
    wait_until_logged(enforcer, &logged)?;
    wire::send(&helper.socket, &()).context("cannot release the worker")?;
    hear::<()>(helper)?;
    Ok((Started { run: id, not_enforced, gateway, settled, has_engine: false }, callers_end))
}

fn wait_until_logged(enforcer: &Enforcer, logged: &mpsc::Receiver<Result<(), String>>) -> Result<(), NotStarted> {
    let began = Instant::now();
    let mut timeout = SILENCE_TIMEOUT;
    loop {
        match logged.recv_timeout(timeout) {
            Ok(logged) => return logged.map_err(|why| NotStarted::Refused(format!("the run was not started: {why}"))),
            Err(mpsc::RecvTimeoutError::Disconnected) => {
                return Err(NotStarted::Unavailable("agsh's services stopped before the run started".into()));
            }
            Err(mpsc::RecvTimeoutError::Timeout) => {}
        }
        timeout = SILENCE_TIMEOUT.saturating_sub(lock(&enforcer.broker_heard).elapsed());
        if timeout.is_zero() {
            return Err(NotStarted::BrokerSilent);
        }
        if began.elapsed() >= MAX_WAIT_FOR_THE_LOG {
            let seconds = MAX_WAIT_FOR_THE_LOG.as_secs();
            return Err(NotStarted::Unavailable(format!("the broker has not logged the run's start in {seconds} s")));
        }
    }
}

/// The start must fit in one event.
fn check_description(sealed: &SealedManifest, as_sent: usize, not_enforced: &[String]) -> Result<()> {
    let gaps = not_enforced.iter().map(String::len).sum::<usize>();
    // What was sent has all that the canonical form has, so most are plainly small enough.
    if as_sent + gaps > MAX_DESCRIPTION_BYTES / 16 && sealed.canonical().len() + gaps > MAX_DESCRIPTION_BYTES {
        return Err(Error::new(format!("the sealed manifest is over {MAX_DESCRIPTION_BYTES} bytes, too large to log")));
    }
    Ok(())
}

/// Hands the run to the pump, which says on the channel when its start is in the log.
fn go_live(
    enforcer: &Enforcer,
    caller: &Caller<'_>,
    mut record: RunRecord,
    private_directories: Vec<OwnedFd>,
    descent: Option<ParentLink>,
) -> Result<mpsc::Receiver<Result<(), String>>, NotStarted> {
    let turns = enforcer.turns(caller.peer.uid);
    let _turn = descent.is_some().then(|| lock(&turns.granting));
    check_caller_waits(caller.connection)?;
    descent.iter().try_for_each(|descent| descent.check_again(enforcer))?;
    if let Some(wish) = descent.and_then(|descent| descent.borrowed) {
        let (id, since_nanos) = (record.id.to_string(), clock::since_boot_nanos());
        record.grants.push(Grant { id, wish, since_nanos, until_nanos: u64::MAX, from_parent: true, revoked: false });
        grants::admit(enforcer, &mut record, since_nanos)?;
        grants::install(enforcer, &record)?;
    }
    runtime::write_record(&enforcer.home, &record)?;
    let (record, mut live) = (Arc::new(record), lock(&enforcer.live));
    // Other launches have gone on since this one was admitted.
    check_room(&live, &caller.peer, 1)?;
    children::charge(&live, &record, &enforcer.home)?;
    live.insert(record.id, Arc::clone(&record));
    drop(live);
    let (on_logged, logged) = mpsc::channel();
    let watched = Watched::new(record, &enforcer.home, private_directories, Arc::clone(caller.shared), on_logged);
    enforcer.notify(Notice::Started(watched));
    Ok(logged)
}

fn hear<T: serde::de::DeserializeOwned>(worker: &Helper) -> Result<(T, Vec<OwnedFd>)> {
    let died = "the worker ended while the cage was being built; a limit of the manifest may be too low for it";
    let (report, fds) = wire::receive_with::<Result<T, String>>(&worker.socket)
        .map_err(|error| Error::new(format!("{died} ({error})")))?;
    Ok((report.map_err(Error::new)?, fds))
}
