//! Ties a run's outlet to the log, the enforcer and the run's worker.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use tokio::net::{TcpStream, UnixStream};

use super::Broker;
use super::line::Line;
use super::run::Run;
use crate::audit::Log;
use crate::budget::Budget;
use crate::egress::{Fault, Outlet, Owner};
use crate::enforcer::messages::{Admit, FromBroker, RunRecord};
use crate::error::{Doing as _, Error};
use crate::os::clock;
use crate::policy::{Decision, Judge};
use crate::proto::Denial;
use crate::proto::event::Kind;
use crate::verbs::{ANY_ORIGIN, Observation, Refusal};
use crate::wire;
use crate::worker::messages::{Job, Reply, SocketJob};

struct Link {
    run: Weak<Run>,
    log: Log,
    line: Arc<Line>,
    worker_socket: PathBuf,
}

pub fn open(broker: &Broker, record: &RunRecord, run: Weak<Run>) -> Arc<Outlet> {
    let worker_socket = record.id.worker_socket(&broker.home);
    let link = Link { run, log: broker.log.clone(), line: Arc::clone(&broker.line), worker_socket };
    Arc::new(Outlet::open(Arc::clone(&broker.egress), record, Box::new(link)))
}

/// Borrows the gateway's sockets from the worker, which answers once the run has begun.
pub fn serve(broker: &Broker, run: &Run) {
    if run.record().gateway.is_none() {
        return;
    }
    let (outlet, desk) = (Arc::clone(&run.context.services.outlet), run.record().id.gateway_socket(&broker.home));
    let mut knows_all = broker.knows_all.subscribe();
    tokio::spawn(async move {
        drop(knows_all.wait_for(|&knows| knows).await);
        let borrow = async { wire::receive_with_async::<()>(&mut UnixStream::connect(desk).await?).await };
        // If the worker does not answer, the run is over.
        if let Ok(Err(error)) = borrow.await.map(|((), sockets)| outlet.serve(sockets)) {
            tracing::error!("{error}");
        }
    });
}

#[tonic::async_trait]
impl Owner for Link {
    fn judge(&self) -> Option<Arc<Judge>> {
        Some(self.run.upgrade()?.context.judge())
    }

    fn tokens(&self) -> Option<Arc<Budget>> {
        Some(Arc::clone(&self.run.upgrade()?.tokens))
    }

    async fn log(&self, kind: Kind) -> Result<(), Error> {
        let run = self.run.upgrade().ok_or_else(|| Error("the run has ended".into()))?;
        // What is left of its tokens is not known.
        if let Some(damage) = run.damage.get()
            && matches!(&kind, Kind::HttpRequest(request) if request.via == "model")
        {
            return Err(Error(damage.clone()));
        }
        let has_happened = match &kind {
            Kind::ModelCall(call) => call.tokens() > 0,
            other => matches!(other, Kind::HttpResponse(_)),
        };
        let event = run.event(kind);
        let logged =
            if has_happened { self.log.append_eventually(event).await } else { self.log.append(vec![event]).await };
        logged.map_err(|error| Error(error.to_string()))
    }

    fn denial(&self, action: &str, decision: Decision, tell: bool) -> Denial {
        let refusal = Refusal::by_rule(action, decision);
        if let Some(run) = self.run.upgrade().filter(|_| tell) {
            let denied = Observation::Denied { origin: ANY_ORIGIN, refusal: refusal.clone(), recoverable: false };
            run.context.observe(clock::since_boot(), denied);
        }
        refusal.into()
    }

    fn tell_of_scrubbing(&self, notice: String) {
        if let Some(run) = self.run.upgrade() {
            run.context.observe(clock::since_boot(), Observation::Scrubbed(notice));
        }
    }

    async fn admit(&self, admit: Admit) {
        let run = admit.run;
        let _ = self.line.outbox.send(FromBroker::Admit(admit));
        self.line.catch_up(Some(run)).await;
    }

    async fn connect(&self, addresses: Vec<SocketAddr>) -> Result<TcpStream, Fault> {
        const ASKING: &str = "have the run's worker connect";
        let mut worker = UnixStream::connect(&self.worker_socket).await.doing(ASKING)?;
        wire::send_async(&mut worker, &Job::Socket(SocketJob::Lend(addresses))).await.doing(ASKING)?;
        loop {
            let (Reply::<()>::Done(done), mut sockets) = wire::receive_with_async(&mut worker).await.doing(ASKING)?
            else {
                continue;
            };
            done.result.map_err(|failure| Fault::Failed(crate::text::clip(&failure.message)))?;
            let socket = std::net::TcpStream::from(
                sockets.pop().ok_or_else(|| Error("the run's worker lent no socket".into()))?,
            );
            return Ok(socket
                .set_nonblocking(true)
                .and_then(|()| socket.set_nodelay(true))
                .and_then(|()| TcpStream::from_std(socket))
                .doing(ASKING)?);
        }
    }
}
