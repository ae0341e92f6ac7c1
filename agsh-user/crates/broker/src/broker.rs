//! The state that all parts of the broker share, and its start.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agsh_api::async_wire;
use agsh_audit::{Exporters, Log, RETRY};
use agsh_base::error::{Context as _, Error, Result};
use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_egress::Egress;
use agsh_ipc::batch::{Batch, BrokerInit, FromBroker, Purpose};
use agsh_ipc::run::{RunId, RunRecord};
use agsh_sys::{memory, wire};
use futures_util::StreamExt as _;
use tokio::net::unix::OwnedReadHalf;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;

use crate::chat::Chats;
use crate::control::ControlApi;
use crate::enforcer_client::EnforcerClient;
use crate::events::Readers;
use crate::fairness::Throttle;
use crate::identities::Identities;
use crate::idle::OpenConnections;
use crate::ingest::{self, Pending};
use crate::manifest_info::Latest;
use crate::messages::Messages;
use crate::redact::Redactor;
use crate::redact::key::DigestKey;
use crate::requests::ask::MAX_REQUESTS_A_MINUTE;
use crate::requests::standing::Standing;
use crate::retention::Pruner;
use crate::run::Run;
use crate::triggers::Triggers;
use crate::{agent, lifecycle, upkeep};

pub struct Broker {
    pub home: Home,
    pub log: Log,
    pub redactor: Arc<Redactor>,
    pub exporters: Exporters,
    pub visits: OpenConnections,
    pub has_listeners: bool,
    pub line: Arc<EnforcerClient>,
    pub runs: Mutex<BTreeMap<RunId, Arc<Run>>>,
    /// Whether `runs` has every live run yet, and so each budget all that has been spent of it.
    pub knows_all: tokio::sync::watch::Sender<bool>,
    pub manifests: Latest,
    pub egress: Arc<Egress>,
    pub readers: Readers,
    pub identities: Identities,
    pub messages: Messages,
    pub standing: Standing,
    pub triggers: Triggers,
    pub chats: Chats,
    /// Counts requests for rights, by user.
    pub asking: Throttle<u32>,
    /// Held while a pause or a resumption is logged and passed on, so that both see the same order.
    pub pausing: tokio::sync::Mutex<()>,
    /// Why no run of the bpf tier can be resumed now.
    pub hook_fault: Mutex<Option<String>>,
}

impl Broker {
    pub fn open(home: Home, egress: Egress, outbox: mpsc::UnboundedSender<FromBroker>) -> Result<Self> {
        let (log, egress) = (Log::open(&home.log()).context("cannot open the log")?, Arc::new(egress));
        let redactor = Arc::new(Redactor::new(Arc::clone(&egress), DigestKey::open(&home.state)?));
        Ok(Self {
            log: log.redacted_by(Arc::clone(&redactor) as _),
            redactor,
            exporters: Exporters::default(),
            visits: OpenConnections::default(),
            has_listeners: false,
            line: Arc::new(EnforcerClient::new(outbox)),
            runs: Mutex::default(),
            knows_all: tokio::sync::watch::Sender::new(false),
            manifests: Latest::default(),
            egress,
            standing: Standing::at(&home.state),
            triggers: Triggers::default(),
            chats: Chats::default(),
            asking: Throttle::new(MAX_REQUESTS_A_MINUTE),
            readers: Readers::default(),
            identities: Identities::open(&home.state).context("cannot load the identities")?,
            messages: Messages::open(&home.state).context("cannot load the messages")?,
            pausing: tokio::sync::Mutex::default(),
            hook_fault: Mutex::default(),
            home,
        })
    }

    pub fn find(&self, wanted: impl Fn(&RunRecord) -> bool) -> Option<Arc<Run>> {
        lock(&self.runs).values().find(|run| wanted(run.record())).cloned()
    }
}

fn listener(fd: OwnedFd) -> Result<UnixListener> {
    let listener = std::os::unix::net::UnixListener::from(fd);
    listener
        .set_nonblocking(true)
        .and_then(|()| UnixListener::from_std(listener))
        .context("cannot take over a listener")
}

/// Serves until the enforcer closes `enforcer`. `open_human_door` is called once every live run is known,
/// so that none of them can be taken for a person.
pub async fn serve(
    home: Home,
    enforcer: std::os::unix::net::UnixStream,
    open_human_door: impl FnOnce(UnixListener, ControlApi),
) -> Result<()> {
    let (BrokerInit { live, credentials, settings, has_listeners }, fds) =
        wire::receive_with(&enforcer).context("cannot hear from the enforcer")?;
    let [human_door, agent_door] = fds.try_into().map_err(|_| Error::new("the enforcer sent no listeners"))?;
    let (human_door, agent_door) = (listener(human_door)?, listener(agent_door)?);

    // The broker of an enforcer that was killed may not have noticed yet.
    let state =
        File::open(&home.state).context(format_args!("cannot open {} as the broker's user", home.state.display()))?;
    state.lock().context("cannot wait for the last broker to stop")?;
    let (outbox, mut outgoing) = mpsc::unbounded_channel();
    let egress = Egress::new(&home, credentials, &live);
    let broker = Broker::open(home, egress, outbox)?;
    let broker =
        Arc::new(Broker { exporters: Exporters::start(&broker.log, &settings.exporters)?, has_listeners, ..broker });
    let pruner = Pruner::new(&broker.log, settings.retention).context("cannot read the log")?;
    let start = Pending::of(&broker, lifecycle::start(&broker.log, &live).context("cannot read the log")?);
    tokio::spawn(broker.log.clone().keep_synced());

    let enforcer = enforcer
        .set_nonblocking(true)
        .and_then(|()| UnixStream::from_std(enforcer))
        .context("cannot take over the line")?;
    let (mut from_enforcer, mut to_enforcer) = enforcer.into_split();
    tokio::spawn(async move {
        while let Some(message) = outgoing.recv().await
            && async_wire::send_async(&mut to_enforcer, &message).await.is_ok()
        {}
    });

    let open_doors = || {
        broker.knows_all.send_replace(true);
        broker.arm_triggers();
        open_human_door(human_door, ControlApi(Arc::clone(&broker)));
        tokio::spawn(agent::serve(agent_door, Arc::clone(&broker)));
        memory::release_code();
    };
    let keep_up = async {
        let _ = broker.knows_all.subscribe().wait_for(|&knows| knows).await;
        tokio::spawn(upkeep::keep(Arc::clone(&broker), pruner)).await
    };
    let idle = settings.idle_seconds.map(Duration::from_secs);
    let stop = tokio::select! {
        stop = take_batches(&broker, &mut from_enforcer, start, live, idle, open_doors) => stop?,
        kept = keep_up => return kept.context("cannot keep the log up"),
    };
    lifecycle::stop(&broker.log, stop != Stop::Unclean).await;
    if stop == Stop::Idle {
        // The enforcer exits too or, if it has news after all, starts another broker.
        let _ = broker.line.outbox.send(FromBroker::Idle);
        let _ = tokio::io::copy(&mut from_enforcer, &mut tokio::io::sink()).await;
    }
    Ok(())
}

#[derive(PartialEq)]
enum Stop {
    Ordered,
    Idle,
    /// The enforcer has gone without a word.
    Unclean,
}

/// Logs `start` and then each batch, until the enforcer stops or there has been no work for `idle`.
async fn take_batches(
    broker: &Arc<Broker>,
    enforcer: &mut OwnedReadHalf,
    start: Pending,
    mut untold: Vec<RunId>,
    idle: Option<Duration>,
    open_doors: impl FnOnce(),
) -> Result<Stop> {
    // As a stream, a batch that is half read is not lost when something else happens first.
    let mut batches = std::pin::pin!(futures_util::stream::unfold(enforcer, |enforcer| async {
        Some((async_wire::receive_async::<Batch>(&mut *enforcer).await.ok()?, enforcer))
    }));
    let (mut unwritten, mut open_doors) = (VecDeque::from([start]), Some(open_doors));
    let mut owes_acknowledgement = false;
    // The first message only says that the broker is there.
    let _ = broker.line.outbox.send(FromBroker::Logged);
    loop {
        if let Err(error) = write_all(broker, &mut unwritten).await {
            let _ = broker.line.outbox.send(FromBroker::Stalled(error.to_string()));
        }
        if let Some(open_doors) = open_doors.take_if(|_| untold.is_empty()) {
            open_doors();
        }
        // While a batch is not acknowledged the enforcer keeps it, new runs are refused, and the kernel counts what it
        // loses. But on a full disk too the doors must open, so the broker must hear of every live run. Those batches
        // hold nothing that the next broker would not be told again.
        if (unwritten.is_empty() || !untold.is_empty()) && std::mem::take(&mut owes_acknowledgement) {
            let _ = broker.line.outbox.send(FromBroker::Logged);
        }
        let batch = tokio::select! {
            biased;
            batch = batches.next() => batch,
            () = tokio::time::sleep(RETRY), if !unwritten.is_empty() => continue,
            () = broker.until_unneeded(idle), if unwritten.is_empty() => return Ok(Stop::Idle),
        };
        let Some(batch) = batch else { return Ok(Stop::Unclean) };
        broker.visits.note_work();
        match batch.purpose {
            Purpose::News => {
                let told: Vec<_> = untold.extract_if(.., |id| batch.started.iter().any(|run| run.id == *id)).collect();
                unwritten.push_back(ingest::read(broker, batch, &told).await?);
                owes_acknowledgement = true;
            }
            Purpose::Answers => ingest::take_answers(broker, batch),
            Purpose::Stop => return Ok(Stop::Ordered),
        }
    }
}

async fn write_all(broker: &Arc<Broker>, unwritten: &mut VecDeque<Pending>) -> Result<(), agsh_audit::Error> {
    while let Some(pending) = unwritten.front_mut() {
        pending.write(broker).await?;
        unwritten.pop_front();
    }
    Ok(())
}
