//! Starts the broker, runs the loop that receives the enforcer's batches, and shuts down.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use agsh_api::async_wire;
use agsh_audit::{Exporters, WRITE_RETRY_INTERVAL};
use agsh_base::error::{Context as _, Error, Result};
use agsh_base::home::Home;
use agsh_egress::Egress;
use agsh_ipc::batch::{Batch, BatchKind, BrokerInit, FromBroker};
use agsh_ipc::run::RunId;
use futures_util::StreamExt as _;
use tokio::net::unix::OwnedReadHalf;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;

use crate::broker::Broker;
use crate::control::ControlApi;
use crate::ingest::{self, PendingBatch};
use crate::retention::Pruner;
use crate::{agent_door, lifecycle, maintenance, signing};

/// Runs the broker until the enforcer closes the socket `enforcer`, on which it has sent `init` with `fds`.
/// `open_human_door` is called only once every live run is known,
/// so that no process of a run can be mistaken for a person.
pub async fn serve(
    home: Home,
    enforcer: std::os::unix::net::UnixStream,
    init: BrokerInit,
    fds: Vec<OwnedFd>,
    open_human_door: impl FnOnce(UnixListener, ControlApi),
) -> Result<()> {
    let BrokerInit { live, credentials, settings, has_listeners } = init;
    let [human_door, agent_door] = fds.try_into().map_err(|_| Error::new("the enforcer sent no listeners"))?;
    let human_door = async_listener(human_door)?;
    let agent_door = async_listener(agent_door)?;

    // If the previous enforcer was killed, its broker may still be running. The lock waits for it to exit.
    let state =
        File::open(&home.state).context(format_args!("cannot open {} as the broker's user", home.state.display()))?;
    state.lock().context("cannot wait for the last broker to stop")?;
    let (outbox, mut outgoing) = mpsc::unbounded_channel();
    let egress = Egress::new(&home, credentials, &live);
    let mut broker = Broker::open(home, egress, outbox)?;
    broker.exporters = Exporters::start(&broker.log, &settings.exporters)?;
    broker.has_listeners = has_listeners;
    let broker = Arc::new(broker);
    let pruner = Pruner::new(&broker.log, settings.retention).context("cannot read the log")?;
    let start = PendingBatch::of(&broker, lifecycle::start(&broker.log, &live).context("cannot read the log")?);
    tokio::spawn(broker.log.clone().keep_synced());

    let enforcer = enforcer
        .set_nonblocking(true)
        .and_then(|()| UnixStream::from_std(enforcer))
        .context("cannot take over the socket to the enforcer")?;
    let (mut from_enforcer, mut to_enforcer) = enforcer.into_split();
    tokio::spawn(async move {
        while let Some(message) = outgoing.recv().await {
            if async_wire::send_async(&mut to_enforcer, &message).await.is_err() {
                break;
            }
        }
    });

    let open_doors = || {
        broker.runs_restored.send_replace(true);
        broker.triggers.arm_triggers();
        open_human_door(human_door, ControlApi(Arc::clone(&broker)));
        tokio::spawn(agent_door::serve(agent_door, Arc::clone(&broker)));
    };
    let maintain = async {
        let _ = broker.runs_restored.subscribe().wait_for(|&restored| restored).await;
        tokio::spawn(maintenance::keep_indexed(broker.log.clone()));
        tokio::spawn(signing::keep_signed(Arc::clone(&broker)));
        tokio::spawn(maintenance::run(Arc::clone(&broker), pruner)).await
    };
    let idle = settings.idle_seconds.map(Duration::from_secs);
    let stop = tokio::select! {
        stop = receive_batches(&broker, &mut from_enforcer, start, live, idle, open_doors) => stop?,
        maintained = maintain => return maintained.context("cannot maintain the log"),
    };
    let reason = match stop {
        Stop::Ordered => Some("stopped"),
        Stop::Idle => Some("idle"),
        Stop::Unclean => None,
    };
    lifecycle::stop(&broker.log, reason, broker.runs.live().len()).await;
    broker.wait_for_exporters().await;
    if stop == Stop::Idle {
        // The enforcer exits too or, if it has new events after all, starts another broker.
        let _ = broker.enforcer.outbox.send(FromBroker::Idle);
        let _ = tokio::io::copy(&mut from_enforcer, &mut tokio::io::sink()).await;
    }
    Ok(())
}

#[derive(PartialEq)]
enum Stop {
    /// The enforcer has told the broker to stop.
    Ordered,
    Idle,
    /// The enforcer has closed the socket without telling the broker to stop.
    Unclean,
}

/// Logs `start` and then each batch, until the enforcer stops or there has been no work for `idle`. `unreported` holds
/// the live runs whose records have not arrived yet, and `open_doors` is called once they all have.
async fn receive_batches(
    broker: &Arc<Broker>,
    enforcer: &mut OwnedReadHalf,
    start: PendingBatch,
    mut unreported: Vec<RunId>,
    idle: Option<Duration>,
    open_doors: impl FnOnce(),
) -> Result<Stop> {
    // A stream keeps the state of a partly read batch when another branch of the `select!` wins.
    let mut batches = std::pin::pin!(futures_util::stream::unfold(enforcer, |enforcer| async {
        Some((async_wire::receive_async::<Batch>(&mut *enforcer).await.ok()?, enforcer))
    }));
    let mut unwritten = VecDeque::from([start]);
    let mut open_doors = Some(open_doors);
    let mut owes_acknowledgement = false;
    // This first acknowledgement is for no batch. It tells the enforcer that the broker is ready.
    let _ = broker.enforcer.outbox.send(FromBroker::Logged);
    loop {
        if let Err(error) = write_all(broker, &mut unwritten).await {
            let _ = broker.enforcer.outbox.send(FromBroker::Stalled(error.to_string()));
        }
        if unreported.is_empty()
            && let Some(open_doors) = open_doors.take()
        {
            open_doors();
        }
        // Withholding the acknowledgement is backpressure: the enforcer keeps the batch, new runs are refused, and the
        // kernel counts the events that it loses. But the doors must open even on a full disk, which takes the record
        // of every live run. So the batches with those records are acknowledged before they are written. The next
        // broker would be sent all that they hold again.
        if owes_acknowledgement && (unwritten.is_empty() || !unreported.is_empty()) {
            owes_acknowledgement = false;
            let _ = broker.enforcer.outbox.send(FromBroker::Logged);
        }
        let batch = tokio::select! {
            biased;
            batch = batches.next() => batch,
            () = tokio::time::sleep(WRITE_RETRY_INTERVAL), if !unwritten.is_empty() => continue,
            () = broker.wait_until_idle(idle), if unwritten.is_empty() => return Ok(Stop::Idle),
        };
        let Some(batch) = batch else { return Ok(Stop::Unclean) };
        broker.connections.reset_idle_timer();
        match batch.kind {
            BatchKind::Log => {
                let inherited: Vec<_> =
                    unreported.extract_if(.., |id| batch.started.iter().any(|run| run.id == *id)).collect();
                unwritten.push_back(ingest::read(broker, batch, &inherited).await?);
                owes_acknowledgement = true;
            }
            BatchKind::Answers => ingest::take_answers(broker, batch),
            BatchKind::Stop => return Ok(Stop::Ordered),
        }
    }
}

async fn write_all(broker: &Arc<Broker>, unwritten: &mut VecDeque<PendingBatch>) -> Result<(), agsh_audit::Error> {
    while let Some(pending) = unwritten.front_mut() {
        pending.write(broker).await?;
        unwritten.pop_front();
    }
    Ok(())
}

fn async_listener(fd: OwnedFd) -> Result<UnixListener> {
    let listener = std::os::unix::net::UnixListener::from(fd);
    listener
        .set_nonblocking(true)
        .and_then(|()| UnixListener::from_std(listener))
        .context("cannot take over a listener")
}
