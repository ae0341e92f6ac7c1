//! The state shared by all parts of one run's egress: its rate limits, its settings, its cancellation, and its access
//! to the broker.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Denial, EventsLost};
use agsh_base::error::{Context as _, Error};
use agsh_base::sync::lock;
use agsh_common::marks::Marks;
use agsh_host::Host;
use agsh_ipc::batch::AllowAddresses;
use agsh_ipc::run::{Gateway, RunId, RunRecord, Tier};
use agsh_policy::{Decision, EgressSettings, Evaluator, HttpRule};
use agsh_sys::clock;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, RwLock, Semaphore};
use tokio_util::sync::CancellationToken;

use crate::budget::Budget;
use crate::loans::Loans;
use crate::request::{Fault, Via};
use crate::requester::Requester;
use crate::shared::Egress;
use crate::vault::Vault;

/// The most lookups and requests that a run may make per second. This bounds how fast a run can fill the log's disk.
const MAX_RATE: u64 = 2000;
/// The most concurrent lookups and requests of a run. Package managers make up to a hundred.
const MAX_REQUESTS: u32 = 256;

/// How long closing waits for the run's last responses to be logged.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

const LOG_UNWRITABLE: &str = "cannot go on, because the log cannot be written";

/// The services that a run's egress needs from the broker.
#[tonic::async_trait]
pub trait EgressBackend: Send + Sync {
    /// Returns the evaluator for the current rights of a process with these marks, or `None` if the run has ended. The
    /// switches in `spared` count as not thrown.
    fn evaluator(&self, marks: Marks, spared: u8) -> Option<Arc<Evaluator>>;

    /// Returns once the evaluators reflect each switch that the kernel has thrown so far.
    async fn catch_up(&self) -> Result<(), Error>;

    /// Throws the run's switches that have a bit in `switches`.
    async fn throw(&self, switches: u8, operation: &str, target: String) -> Result<(), Error>;

    /// Returns the run's budget of model tokens, or `None` if the run has ended.
    fn tokens(&self) -> Option<Arc<Budget>>;

    async fn log(&self, kind: Kind) -> Result<(), Error>;

    /// Converts `decision` into the denial of an event. With `notify`, also reports it to the run's active commands.
    fn denial(&self, action: &str, decision: Decision, notify: bool) -> Denial;

    /// Asks the person at the run's terminal for the rights in `manifest`, if someone is there. Returns whether the run
    /// has got them.
    async fn hold(&self, manifest: serde_json::Value) -> bool;

    /// Reports to the run's active commands that a reply was masked or withheld.
    fn report_scrubbing(&self, notice: String);

    /// Lets the run connect to the addresses that a declared name resolved to. Returns once the kernel allows them.
    async fn allow_addresses(&self, admit: AllowAddresses);

    /// Finds the process of the run that holds the socket with this inode number.
    async fn find_requester(&self, socket: u64) -> Option<Requester>;

    /// Has the run's worker make the connection, so that the sandbox's rules apply to it.
    async fn connect(&self, addresses: Vec<SocketAddr>) -> Result<TcpStream, Fault>;
}

pub(crate) struct RunContext {
    pub(super) egress: Arc<Egress>,
    pub(super) backend: Box<dyn EgressBackend>,
    pub(super) loans: Arc<Loans>,
    pub(super) id: RunId,
    pub(super) uid: u32,
    pub(super) tier: Tier,
    pub(super) gateway: Option<Gateway>,
    /// Cancelled when the run ends.
    closed: CancellationToken,
    settings: OnceLock<Result<EgressSettings, Error>>,
    requests: Arc<Semaphore>,
    /// The current second since boot, and the number of lookups and requests made in it.
    rate: Mutex<(u64, u64)>,
    /// The number of rate-limit refusals that have not been logged yet.
    unlogged_refusals: AtomicU64,
    /// Each log write in progress holds a read guard, so that closing can wait for all of them by taking the write
    /// guard.
    writes: Arc<RwLock<()>>,
    log_is_failing: AtomicBool,
}

impl RunContext {
    pub(crate) fn new(
        egress: Arc<Egress>,
        record: &RunRecord,
        loans: Arc<Loans>,
        backend: Box<dyn EgressBackend>,
    ) -> Self {
        Self {
            egress,
            backend,
            loans,
            id: record.id,
            uid: record.uid,
            tier: record.tier,
            gateway: record.gateway.clone(),
            closed: CancellationToken::new(),
            settings: OnceLock::new(),
            requests: Arc::new(Semaphore::new(MAX_REQUESTS as usize)),
            rate: Mutex::default(),
            unlogged_refusals: AtomicU64::new(0),
            writes: Arc::default(),
            log_is_failing: AtomicBool::new(false),
        }
    }

    /// Cancels the run's lookups and requests, and waits up to [`CLOSE_TIMEOUT`] for their events to be logged.
    pub(crate) async fn close(self: &Arc<Self>) {
        self.closed.cancel();
        let stopped = async { (self.requests.acquire_many(MAX_REQUESTS).await, self.writes.write().await) };
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, stopped).await;
        self.log_refusals().await;
    }

    /// Spawns `work` as a task that is cancelled when the run ends.
    pub(super) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(Requester::current().during(work)));
    }

    /// Awaits `work`, but cancels it and fails if the run ends first.
    pub(super) async fn while_open<T>(&self, work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        self.closed.run_until_cancelled(work).await.unwrap_or_else(|| Err(Fault::run_ended()))
    }

    pub(super) fn evaluator(&self) -> Result<Arc<Evaluator>, Fault> {
        self.evaluator_for(Requester::current().marks, 0)
    }

    /// Returns the evaluator that decides on data which the run has already handed over. The run may have read that
    /// data just before, and so thrown a switch that the broker has not heard of.
    pub(super) async fn latest_evaluator(&self) -> Result<Arc<Evaluator>, Fault> {
        self.backend.catch_up().await?;
        self.evaluator()
    }

    pub(super) fn evaluator_for(&self, marks: Marks, spared: u8) -> Result<Arc<Evaluator>, Fault> {
        match self.backend.evaluator(marks, spared) {
            Some(evaluator) if !self.closed.is_cancelled() => Ok(evaluator),
            _ => Err(Fault::run_ended()),
        }
    }

    /// Returns the host's egress settings. They are loaded on first use and stay fixed for the rest of the run.
    pub(super) fn settings(&self) -> Result<&EgressSettings, Error> {
        let load = || Host::load(&self.egress.home).map(|host| host.egress).context("the host's settings are unusable");
        self.settings.get_or_init(load).as_ref().map_err(Error::clone)
    }

    /// Returns the current secrets of the run's user, and those that are lent to the run.
    pub(crate) fn vault(&self) -> Result<Arc<Vault>, Error> {
        Ok(self.loans.add_to(self.egress.secrets.of(self.uid)?))
    }

    /// Just after a restart of the broker, gives the run's caller a moment to lend again a secret that is missing.
    pub(crate) async fn wait_for_loans(&self) {
        if self.loans.may_be_lent_again()
            && let (Ok(evaluator), Ok(vault)) = (self.evaluator(), self.vault())
            && evaluator.sealed().requests().filter_map(HttpRule::secret).any(|name| vault.get(name).is_none())
        {
            self.loans.wait_until_lent_again().await;
        }
    }

    /// Logs an event in a task of its own, so the write completes even if the returned future is dropped.
    pub(super) fn log(self: &Arc<Self>, mut kind: Kind) -> impl Future<Output = Result<(), Error>> + use<> {
        Requester::current().name_in(&mut kind);
        let run = Arc::clone(self);
        let permit = Arc::clone(&self.writes).try_read_owned();
        let written = tokio::spawn(async move {
            let written = run.backend.log(kind).await;
            run.log_is_failing.store(written.is_err(), Ordering::Relaxed);
            drop(permit);
            written
        });
        async { written.await.context(LOG_UNWRITABLE)?.context(LOG_UNWRITABLE) }
    }

    /// Fails if the last log write failed. Call this before an action whose event can only be written afterwards. The
    /// caller logs the refusal, and that write detects when the log works again.
    pub(super) fn check_log(&self) -> Result<(), Fault> {
        if self.log_is_failing.load(Ordering::Relaxed) { Err(Fault::Failed(LOG_UNWRITABLE.into())) } else { Ok(()) }
    }

    /// Counts one lookup or request against the run's rate limit, and holds a concurrency slot until the permit is
    /// dropped. Refusals are not logged singly, but summed into one `events_lost` a second.
    pub(super) fn acquire_permit(self: &Arc<Self>) -> Result<OwnedSemaphorePermit, Fault> {
        let second = clock::since_boot().as_secs();
        let mut rate = lock(&self.rate);
        let count = if rate.0 == second { rate.1 + 1 } else { 1 };
        *rate = (second, count);
        if count <= MAX_RATE
            && let Ok(permit) = Arc::clone(&self.requests).try_acquire_owned()
        {
            return Ok(permit);
        }
        if self.unlogged_refusals.fetch_add(1, Ordering::Relaxed) == 0 {
            let run = Arc::clone(self);
            self.spawn(async move {
                tokio::time::sleep(Duration::from_secs(1)).await;
                run.log_refusals().await;
            });
        }
        Err(Fault::Busy(format!(
            "a run may make {MAX_RATE} lookups and requests a second, and {MAX_REQUESTS} at once; try again"
        )))
    }

    async fn log_refusals(self: &Arc<Self>) {
        let denied = self.unlogged_refusals.swap(0, Ordering::Relaxed);
        if denied > 0 && self.log(Kind::EventsLost(EventsLost { denied, allowed: 0 })).await.is_err() {
            self.unlogged_refusals.fetch_add(denied, Ordering::Relaxed);
        }
    }

    /// Returns the `denial` and `error` fields of the event for `fault`. Only one of them is set.
    pub(super) fn explain(&self, fault: &Fault, action: &str, via: Via) -> (Option<Denial>, String) {
        match fault {
            Fault::Denied(decision) => {
                let notify = ![Via::Verb, Via::Server].contains(&via) && !decision.quiet;
                (Some(self.backend.denial(action, Decision::clone(decision), notify)), String::new())
            }
            other => (None, other.message().into()),
        }
    }
}

/// Spawns the tasks of an HTTP/2 connection, so that they are cancelled when the run ends.
#[derive(Clone)]
pub(crate) struct RunExecutor(pub Arc<RunContext>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for RunExecutor {
    fn execute(&self, task: F) {
        self.0.spawn(task);
    }
}
