//! One run's share of egress: its limits, its CA, and its line to the broker.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Denial, EventsLost};
use agsh_base::error::{Context as _, Error};
use agsh_base::sync::lock;
use agsh_ipc::batch::Admit;
use agsh_ipc::run::{Gateway, RunId, RunRecord, Tier};
use agsh_policy::{Decision, EgressSettings, Evaluator, Host};
use agsh_sys::clock;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, RwLock, Semaphore};
use tokio_util::sync::CancellationToken;

use crate::budget::Budget;
use crate::request::{Fault, Via};
use crate::secrets::Vault;
use crate::shared::Egress;

/// Lookups and requests of one run, each second. It bounds how fast a run can fill the log's disk.
const MAX_RATE: u64 = 2000;
/// Requests of one run that are under way. Package managers make up to a hundred.
const MAX_REQUESTS: u32 = 256;

/// How long the end of a run waits for its last responses to be logged.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

const LOG_UNWRITABLE: &str = "cannot go on, because the log cannot be written";

/// What an outlet needs of the broker.
#[tonic::async_trait]
pub trait Owner: Send + Sync {
    /// What the run holds now, unless it has ended.
    fn evaluator(&self) -> Option<Arc<Evaluator>>;

    fn tokens(&self) -> Option<Arc<Budget>>;

    async fn log(&self, kind: Kind) -> Result<(), Error>;

    /// The denial as an event has it. With `notify`, commands that are running hear of it too.
    fn denial(&self, action: &str, decision: Decision, notify: bool) -> Denial;

    /// Tells the commands that are running that a reply was changed or withheld.
    fn report_scrubbing(&self, notice: String);

    /// Returns once the kernel has the addresses.
    async fn admit(&self, admit: Admit);

    /// Has the run's worker connect, so that the cage decides.
    async fn connect(&self, addresses: Vec<SocketAddr>) -> Result<TcpStream, Fault>;
}

pub(crate) struct RunContext {
    pub(super) egress: Arc<Egress>,
    pub(super) backend: Box<dyn Owner>,
    pub(super) id: RunId,
    pub(super) uid: u32,
    pub(super) tier: Tier,
    pub(super) gateway: Option<Gateway>,
    closed: CancellationToken,
    settings: OnceLock<Result<EgressSettings, String>>,
    requests: Arc<Semaphore>,
    /// A second since boot, and how much was asked in it.
    rate: Mutex<(u64, u64)>,
    /// Refusals for being over a limit that are not yet counted in the log.
    unlogged_refusals: AtomicU64,
    /// Shared by the events that are being written.
    writes: Arc<RwLock<()>>,
    log_is_failing: AtomicBool,
}

impl RunContext {
    pub(crate) fn new(egress: Arc<Egress>, record: &RunRecord, backend: Box<dyn Owner>) -> Self {
        Self {
            egress,
            backend,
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

    /// Stops all that the run has under way, and returns once that is in the log.
    pub(crate) async fn close(self: &Arc<Self>) {
        self.closed.cancel();
        let stopped = async { (self.requests.acquire_many(MAX_REQUESTS).await, self.writes.write().await) };
        drop(tokio::time::timeout(CLOSE_TIMEOUT, stopped).await);
        self.log_refusals().await;
    }

    /// Runs `work` until it ends or the run does.
    pub(super) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(work));
    }

    /// Ends `work` if the run ends first.
    pub(super) async fn while_open<T>(&self, work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        self.closed.run_until_cancelled(work).await.unwrap_or_else(|| Err(Fault::run_ended()))
    }

    pub(super) fn evaluator(&self) -> Result<Arc<Evaluator>, Fault> {
        self.backend.evaluator().filter(|_| !self.closed.is_cancelled()).ok_or_else(Fault::run_ended)
    }

    /// As they were when the run first needed them.
    pub(super) fn settings(&self) -> Result<&EgressSettings, Error> {
        let load = || Host::load(&self.egress.home).map(|host| host.egress).map_err(|error| error.to_string());
        self.settings
            .get_or_init(load)
            .as_ref()
            .map_err(|error| Error::new(format!("the host's settings are unusable: {error}")))
    }

    /// The secrets of the run's user.
    pub(crate) fn vault(&self) -> Result<Arc<Vault>, Error> {
        self.egress.secrets.of(self.uid)
    }

    /// The event is written whether or not anyone waits for that.
    pub(super) fn log(self: &Arc<Self>, kind: Kind) -> impl Future<Output = Result<(), Error>> + use<> {
        let (run, permit) = (Arc::clone(self), Arc::clone(&self.writes).try_read_owned());
        let written = tokio::spawn(async move {
            let written = run.backend.log(kind).await;
            run.log_is_failing.store(written.is_err(), Ordering::Relaxed);
            drop(permit);
            written
        });
        async { written.await.context(LOG_UNWRITABLE)?.context(LOG_UNWRITABLE) }
    }

    /// For a step whose event can only follow it. The refusal is logged in turn, which shows when the log is back.
    pub(super) fn check_log(&self) -> Result<(), Fault> {
        if self.log_is_failing.load(Ordering::Relaxed) {
            Err(Fault::Failed(format!("cannot {LOG_UNWRITABLE}")))
        } else {
            Ok(())
        }
    }

    /// Takes one lookup or request from the run's allowance, until the permit is dropped.
    pub(super) fn acquire_permit(self: &Arc<Self>) -> Result<OwnedSemaphorePermit, Fault> {
        let (second, mut rate) = (clock::since_boot().as_secs(), lock(&self.rate));
        *rate = (second, if rate.0 == second { rate.1 + 1 } else { 1 });
        let permit = Arc::clone(&self.requests).try_acquire_owned().ok().filter(|_| rate.1 <= MAX_RATE);
        permit.ok_or_else(|| {
            if self.unlogged_refusals.fetch_add(1, Ordering::Relaxed) == 0 {
                let run = Arc::clone(self);
                self.spawn(async move {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    run.log_refusals().await;
                });
            }
            Fault::Busy(format!(
                "a run may make {MAX_RATE} lookups and requests a second, and {MAX_REQUESTS} at once; try again"
            ))
        })
    }

    async fn log_refusals(self: &Arc<Self>) {
        let denied = self.unlogged_refusals.swap(0, Ordering::Relaxed);
        if denied > 0 && self.log(Kind::EventsLost(EventsLost { denied, allowed: 0 })).await.is_err() {
            self.unlogged_refusals.fetch_add(denied, Ordering::Relaxed);
        }
    }

    /// The parts of an event that say what went wrong.
    pub(super) fn explain(&self, fault: &Fault, action: &str, via: Via) -> (Option<Denial>, String) {
        match fault {
            Fault::Denied(decision) => {
                let notify = via != Via::Verb && !decision.quiet;
                (Some(self.backend.denial(action, Decision::clone(decision), notify)), String::new())
            }
            other => (None, other.message().into()),
        }
    }
}
