//! The unprivileged service: it knows who is calling, takes each call down one path, and writes the log.

pub mod agent;
mod call;
pub mod chat;
mod compare;
pub mod control;
mod described;
pub mod events;
mod explain;
pub mod fairness;
mod family;
mod feed;
pub mod identities;
pub mod idle;
mod messages;
mod outlet;
mod oversight;
mod pause;
mod people;
mod quota;
mod redact;
mod requests;
mod retention;
mod run;
mod secrets;
mod status;
mod term;
pub mod triggers;
mod visitors;
mod warrants;
pub mod watch;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;

use self::chat::Chats;
use self::control::Control;
use self::events::Readers;
use self::fairness::Throttle;
use self::feed::Line;
use self::identities::Identities;
use self::idle::Visits;
use self::messages::Messages;
use self::redact::{DigestKey, Redactor};
use self::requests::Standing;
use self::run::Run;
use self::triggers::Triggers;
use crate::audit::Log;
use crate::audit::export::Exporters;
use crate::egress::Egress;
use crate::enforcer::messages::{Batch, FromBroker, RunId, RunRecord, Welcome};
use crate::error::{Doing as _, Error, Result, lock};
use crate::home::Home;
use crate::proto::{self, event::Kind};
use crate::wire;

struct Broker {
    home: Home,
    log: Log,
    redactor: Arc<Redactor>,
    exporters: Exporters,
    visits: Visits,
    has_listeners: bool,
    line: Arc<Line>,
    runs: Mutex<BTreeMap<RunId, Arc<Run>>>,
    /// Whether `runs` has every live run yet, and so each budget all that has been spent of it.
    knows_all: tokio::sync::watch::Sender<bool>,
    manifests: described::Latest,
    egress: Arc<Egress>,
    readers: Readers,
    identities: Identities,
    messages: Messages,
    standing: Standing,
    triggers: Triggers,
    chats: Chats,
    /// Counts requests for rights, by user.
    asking: Throttle<u32>,
    /// Held while a pause or a resumption is logged and passed on, so that both see the same order.
    pausing: tokio::sync::Mutex<()>,
    /// Why no run of the bpf tier can be resumed now.
    hook_fault: Mutex<Option<String>>,
}

impl Broker {
    fn open(home: Home, egress: Egress, outbox: mpsc::UnboundedSender<FromBroker>) -> Result<Self> {
        let (log, egress) = (Log::open(&home.log()).doing("open the log")?, Arc::new(egress));
        let redactor = Arc::new(Redactor::new(Arc::clone(&egress), DigestKey::open(&home.state)?));
        Ok(Self {
            log: log.redacted_by(Arc::clone(&redactor) as _),
            redactor,
            exporters: Exporters::default(),
            visits: Visits::default(),
            has_listeners: false,
            line: Arc::new(Line::new(outbox)),
            runs: Mutex::default(),
            knows_all: tokio::sync::watch::Sender::new(false),
            manifests: described::Latest::default(),
            egress,
            standing: Standing::at(&home.state),
            triggers: Triggers::default(),
            chats: Chats::default(),
            asking: Throttle::new(requests::MAX_REQUESTS_A_MINUTE),
            readers: Readers::default(),
            identities: Identities::open(&home.state).doing("load the identities")?,
            messages: Messages::open(&home.state).doing("load the messages")?,
            pausing: tokio::sync::Mutex::default(),
            hook_fault: Mutex::default(),
            home,
        })
    }

    fn find(&self, wanted: impl Fn(&RunRecord) -> bool) -> Option<Arc<Run>> {
        lock(&self.runs).values().find(|run| wanted(run.record())).cloned()
    }
}

fn listener(fd: OwnedFd) -> Result<UnixListener> {
    let listener = std::os::unix::net::UnixListener::from(fd);
    listener.set_nonblocking(true).and_then(|()| UnixListener::from_std(listener)).doing("take over a listener")
}

/// Serves until the enforcer closes `enforcer`. `open_human_door` is called once every live run is known,
/// so that none of them can be taken for a person.
pub async fn serve(
    home: Home,
    enforcer: std::os::unix::net::UnixStream,
    open_human_door: impl FnOnce(UnixListener, Control),
) -> Result<()> {
    let (Welcome { live: mut untold, credentials, settings, has_listeners }, fds) =
        wire::receive_with(&enforcer).doing("hear from the enforcer")?;
    let [human_door, agent_door] = fds.try_into().map_err(|_| Error("the enforcer sent no listeners".into()))?;
    let mut doors = Some((listener(human_door)?, listener(agent_door)?, open_human_door));

    // The broker of an enforcer that was killed may not have noticed yet.
    let state = File::open(&home.state).doing(format_args!("open {} as the broker's user", home.state.display()))?;
    state.lock().doing("wait for the last broker to stop")?;
    let (outbox, mut outgoing) = mpsc::unbounded_channel();
    let egress = Egress::new(&home, credentials, &untold);
    let broker = Broker::open(home, egress, outbox)?;
    let broker =
        Arc::new(Broker { exporters: Exporters::start(&broker.log, &settings.exporters)?, has_listeners, ..broker });
    let started = Kind::ServiceStarted(proto::ServiceStarted { version: env!("CARGO_PKG_VERSION").into() });
    // On a full disk the log can still be read and exported, and runs ended.
    let _ = broker.log.append_eventually(control::event_of(0, started)).await;

    let enforcer =
        enforcer.set_nonblocking(true).and_then(|()| UnixStream::from_std(enforcer)).doing("take over the line")?;
    let (mut from_enforcer, mut to_enforcer) = enforcer.into_split();
    tokio::spawn(async move {
        while let Some(message) = outgoing.recv().await
            && wire::send_async(&mut to_enforcer, &message).await.is_ok()
        {}
    });

    loop {
        let _ = broker.line.outbox.send(FromBroker::Logged);
        if let Some((human_door, agent_door, open_human_door)) = doors.take_if(|_| untold.is_empty()) {
            broker.knows_all.send_replace(true);
            broker.arm_triggers();
            open_human_door(human_door, Control(Arc::clone(&broker)));
            tokio::spawn(agent::serve(agent_door, Arc::clone(&broker)));
            tokio::spawn(retention::keep(Arc::clone(&broker), settings.retention));
            crate::sys::memory::release_code();
        }
        let batch = tokio::select! {
            biased;
            batch = wire::receive_async::<Batch>(&mut from_enforcer) => batch,
            () = broker.until_unneeded(settings.idle_seconds.map(Duration::from_secs)) => break,
        };
        let Ok(batch) = batch else { return Ok(()) };
        broker.visits.note_work();
        untold.retain(|id| batch.started.iter().all(|record| record.id != *id));
        // The enforcer says nothing until it is answered, so anything heard meanwhile is its end.
        tokio::select! {
            biased;
            taken = feed::take(&broker, batch) => taken?,
            _ = tokio::io::AsyncReadExt::read_u8(&mut from_enforcer) => return Ok(()),
        }
    }
    // The enforcer exits too or, if it has news after all, starts another broker.
    let _ = broker.line.outbox.send(FromBroker::Idle);
    let _ = tokio::io::copy(&mut from_enforcer, &mut tokio::io::sink()).await;
    Ok(())
}
