//! Connects a run's [`RunEgress`] to the log, the enforcer and the run's worker.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use agsh_api::async_socket::Socket;
use agsh_api::proto::Denial;
use agsh_api::proto::event::Kind;
use agsh_audit::Log;
use agsh_base::error::{Context as _, Error};
use agsh_base::text;
use agsh_common::marks::Marks;
use agsh_egress::{Budget, EgressBackend, Fault, Loans, Requester, RunEgress};
use agsh_ipc::batch::{AllowAddresses, FromBroker};
use agsh_ipc::run::{RunRecord, Tier};
use agsh_jobs::details::{SocketHolder, SocketJob};
use agsh_jobs::job::Job;
use agsh_policy::{Decision, Evaluator};
use agsh_sys::clock;
use agsh_verbs::{ANY_ORIGIN, Observation, Refusal};
use tokio::net::TcpStream;

use crate::broker::Broker;
use crate::enforcer_client::EnforcerClient;
use crate::observing;
use crate::requests::service::Requests;
use crate::run::Run;
use crate::switches::Switches;

struct EgressOwner {
    run: Weak<Run>,
    log: Log,
    enforcer: Arc<EnforcerClient>,
    requests: Arc<Requests>,
    switches: Arc<Switches>,
}

pub(crate) fn open(broker: &Broker, record: &RunRecord, run: Weak<Run>) -> Arc<RunEgress> {
    let owner = EgressOwner {
        run,
        log: broker.log.clone(),
        enforcer: Arc::clone(&broker.enforcer),
        requests: Arc::clone(&broker.requests),
        switches: Arc::clone(&broker.switches),
    };
    let loans = match broker.runs.parent_of(record) {
        Some(parent) => Arc::clone(parent.context.services.run_egress.loans()),
        None => Loans::new(!*broker.runs_restored.borrow()),
    };
    Arc::new(RunEgress::open(Arc::clone(&broker.egress), record, loans, Box::new(owner)))
}

/// Gets the gateway's sockets from the worker, and serves them. The worker answers once the run has started.
pub(crate) fn serve(broker: &Broker, run: &Run) {
    if run.record().gateway.is_none() {
        return;
    }
    let run_egress = Arc::clone(&run.context.services.run_egress);
    let gateway_socket = run.record().id.gateway_socket(&broker.home);
    let mut runs_restored = broker.runs_restored.subscribe();
    tokio::spawn(async move {
        let _ = runs_restored.wait_for(|&restored| restored).await;
        let borrow = async { Socket::connect(&gateway_socket).await?.receive_with::<()>().await };
        // A worker that does not answer means that the run is over, which is no error.
        let Ok(((), sockets)) = borrow.await else { return };
        if let Err(error) = run_egress.serve(sockets) {
            tracing::error!("{error}");
        }
    });
}

#[tonic::async_trait]
impl EgressBackend for EgressOwner {
    fn evaluator(&self, marks: Marks, spared: u8) -> Option<Arc<Evaluator>> {
        let run = self.run.upgrade()?;
        run.evaluator_for(clock::since_boot_nanos(), marks, run.switches.causes(spared))
    }

    async fn catch_up(&self) -> Result<(), Error> {
        // In the Landlock tier only verbs throw a switch, and each call catches up before it returns.
        match self.run.upgrade().filter(|run| run.record().tier == Tier::Bpf) {
            Some(run) => self.switches.catch_up(&run).await,
            None => Ok(()),
        }
    }

    async fn throw(&self, switches: u8, operation: &str, target: String) -> Result<(), Error> {
        let run = self.run.upgrade().ok_or_else(|| Error::new("the run has ended"))?;
        self.switches.throw(&run, switches, operation, target).await
    }

    fn tokens(&self) -> Option<Arc<Budget>> {
        Some(Arc::clone(&self.run.upgrade()?.tokens))
    }

    async fn log(&self, mut kind: Kind) -> Result<(), Error> {
        let run = self.run.upgrade().ok_or_else(|| Error::new("the run has ended"))?;
        // The model is refused to a damaged run, because its remaining token budget is unknown.
        if let Some(damage) = run.damage.get()
            && matches!(&kind, Kind::HttpRequest(request) if request.via == "model")
        {
            return Err(Error::new(damage.clone()));
        }
        let has_happened = match &kind {
            Kind::ModelCall(call) => call.was_charged(),
            other => matches!(other, Kind::HttpResponse(_)),
        };
        if let Some(manifest) = run.context.evaluator().observed() {
            observing::mark_egress(&mut kind, manifest);
        }
        let event = run.event(kind);
        let logged =
            if has_happened { self.log.append_eventually(event).await } else { self.log.append(vec![event]).await };
        logged.map_err(Error::wrap)
    }

    fn denial(&self, action: &str, decision: Decision, report: bool) -> Denial {
        let refusal = Refusal::by_rule(action, decision);
        if report && let Some(run) = self.run.upgrade() {
            let origin = Requester::current().origin.unwrap_or(ANY_ORIGIN);
            let denied = Observation::Denied { origin, refusal: Box::new(refusal.clone()), recoverable: false };
            run.context.observe(clock::since_boot(), denied);
        }
        refusal.into()
    }

    async fn hold(&self, manifest: serde_json::Value) -> bool {
        let Some(run) = self.run.upgrade() else { return false };
        Arc::clone(&self.requests).hold(run, manifest).await
    }

    fn report_scrubbing(&self, notice: String) {
        if let Some(run) = self.run.upgrade() {
            run.context.observe(clock::since_boot(), Observation::Scrubbed(notice));
        }
    }

    async fn allow_addresses(&self, admit: AllowAddresses) {
        let run = admit.run;
        let _ = self.enforcer.outbox.send(FromBroker::AllowAddresses(admit));
        self.enforcer.flush(Some(run)).await;
    }

    async fn find_requester(&self, socket: u64) -> Option<Requester> {
        let run = self.run.upgrade()?;
        let (done, fds) =
            run.context.services.worker.ask::<Option<SocketHolder>>(&Job::FindSocket(socket)).await.ok()?;
        run.requester_of(done.result.ok()??, fds)
    }

    async fn connect(&self, addresses: Vec<SocketAddr>) -> Result<TcpStream, Fault> {
        const CONTEXT: &str = "cannot have the run's worker connect";
        let worker =
            Arc::clone(&self.run.upgrade().ok_or_else(|| Error::new("the run has ended"))?.context.services.worker);
        let job = match Requester::current().marks {
            Marks(0) => Job::Socket(SocketJob::Lend(addresses)),
            Marks(marks) => Job::LendMarked(addresses, marks),
        };
        let (done, mut sockets) =
            worker.exchange::<()>(&job, Some(Requester::current()), |_| {}).await.context(CONTEXT)?;
        done.result.map_err(|failure| Fault::Failed(text::clip(&failure.message)))?;
        let socket =
            std::net::TcpStream::from(sockets.pop().ok_or_else(|| Error::new("the run's worker lent no socket"))?);
        let prepared = socket.set_nonblocking(true).and_then(|()| socket.set_nodelay(true));
        Ok(prepared.and_then(|()| TcpStream::from_std(socket)).context(CONTEXT)?)
    }
}
