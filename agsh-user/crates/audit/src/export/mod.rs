//! Exporters. Each reads the log from its own cursor, so a slow or failing consumer cannot affect a run.

mod file;
mod messages;
mod otlp;
mod outcome;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Event, ExportRejected, ExporterStatus};
use agsh_base::error::{Context as _, Error, Result};
use agsh_base::sync::lock;
use agsh_base::text;
use agsh_ipc::settings::{Destination, Rotation};
use agsh_sys::clock;

use crate::error;
use crate::export::outcome::Outcome;
use crate::filter::Filter;
use crate::log::Log;
use crate::ocsf::Mapper;

/// A batch ends before the event that would take it past this size. Collectors accept 4 MiB, which is enough for the
/// largest event in a batch of its own.
const BATCH_BYTES: usize = 1 << 20;
/// An exporter that is fewer than this many events behind waits [`LINGER`] for more, since each batch costs an fsync.
const LINGER_THRESHOLD: u64 = 256;
const LINGER: Duration = Duration::from_millis(200);
const INITIAL_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// The cap on a delay that a collector requests, so that a bad value cannot stop the export.
const MAX_REQUESTED_DELAY: Duration = Duration::from_hours(1);
/// The delay after a refusal that only an operator can fix, such as one for bad credentials.
const DELAY_AFTER_REFUSAL: Duration = Duration::from_mins(5);

enum Sink {
    Otlp(Box<otlp::Client>),
    File(Rotation),
}

type Encode = fn(&Event, &serde_json::Value) -> Vec<u8>;

impl Sink {
    fn new(name: &str, destination: &Destination) -> Result<Self> {
        match destination {
            Destination::Otlp(collector) => otlp::Client::new(collector).map(|client| Self::Otlp(client.into())),
            Destination::File(rotation) => Ok(Self::File(rotation.clone())),
        }
        .context(format_args!("export.{name}"))
    }

    fn encoder(&self) -> Encode {
        match self {
            Self::Otlp(_) => messages::record,
            Self::File(_) => |_, ocsf| file::line(ocsf),
        }
    }

    async fn deliver(&mut self, records: &Arc<Vec<Vec<u8>>>) -> Outcome {
        match self {
            Self::Otlp(client) => client.export(records).await,
            Self::File(rotation) => {
                let rotation = rotation.clone();
                let lines = Arc::clone(records);
                let written = blocking(move || file::append(&rotation, &lines)).await;
                written.map_or_else(|error| Outcome::Retry(None, error.to_string()), |()| Outcome::Delivered)
            }
        }
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.context("cannot finish the work")?
}

/// The events after a cursor, up to `last_seq`.
#[derive(Default)]
struct Batch {
    records: Vec<Vec<u8>>,
    last_seq: u64,
    /// Whether any event is not an `export_rejected`. The rejection of a batch of only those is not logged, since that
    /// would loop forever.
    has_other_events: bool,
    /// Why the event `last_seq` cannot be read, if it cannot. The batch then has no records.
    damage: Option<String>,
}

/// Checks that an exporter could be started for each of `destinations`.
pub fn check(destinations: &BTreeMap<String, Destination>) -> Result<()> {
    destinations.iter().try_for_each(|(name, destination)| Sink::new(name, destination).map(drop))
}

#[derive(Default)]
pub struct Exporters(Vec<Arc<Exporter>>);

impl Exporters {
    pub fn start(log: &Log, destinations: &BTreeMap<String, Destination>) -> Result<Self> {
        let start = |(name, destination): (&String, &Destination)| {
            let sink = Sink::new(name, destination)?;
            let mark = format!("export.{name}");
            let exported_seq = log.mark(&mark).context("cannot read an exporter's cursor")?;
            let destination = match destination {
                Destination::Otlp(collector) => collector.origin.to_string(),
                Destination::File(rotation) => text::from_os(&rotation.path),
            };
            let status = ExporterStatus { name: name.clone(), destination, exported_seq, ..ExporterStatus::default() };
            let exporter =
                Arc::new(Exporter { log: log.clone(), mark, mapper: Mapper::default(), status: status.into() });
            tokio::spawn(Arc::clone(&exporter).run(sink));
            Ok(exporter)
        };
        destinations.iter().map(start).collect::<Result<_>>().map(Self)
    }

    pub fn statuses(&self) -> Vec<ExporterStatus> {
        self.0.iter().map(|exporter| exporter.status()).collect()
    }
}

struct Exporter {
    log: Log,
    mark: String,
    mapper: Mapper,
    status: Mutex<ExporterStatus>,
}

impl Exporter {
    fn status(&self) -> ExporterStatus {
        let status = lock(&self.status).clone();
        ExporterStatus { pending: self.log.committed().borrow().saturating_sub(status.exported_seq), ..status }
    }

    async fn run(self: Arc<Self>, mut sink: Sink) {
        let mut committed = self.log.committed();
        let encode = sink.encoder();
        loop {
            let cursor = lock(&self.status).exported_seq;
            let Ok(last) = committed.wait_for(move |&last| last > cursor).await.map(|last| *last) else { return };
            if last - cursor < LINGER_THRESHOLD {
                tokio::time::sleep(LINGER).await;
            }
            let exporter = Arc::clone(&self);
            let through = *committed.borrow();
            let Batch { records, last_seq, has_other_events, damage } =
                match blocking(move || exporter.read(cursor, through, encode)).await {
                    Ok(batch) => batch,
                    Err(error) => {
                        self.note_failure(&error.to_string());
                        tokio::time::sleep(MAX_BACKOFF).await;
                        continue;
                    }
                };
            let rejection = match damage {
                Some(why) => Some((1, why)),
                None if records.is_empty() => None,
                None => self.deliver(&mut sink, records).await,
            };
            let rejection = rejection.map(|(events, error)| ExportRejected {
                exporter: lock(&self.status).name.clone(),
                first_seq: cursor + 1,
                last_seq,
                events,
                error: text::clip(&error),
            });
            self.advance(last_seq, rejection, has_other_events).await;
        }
    }

    fn read(&self, cursor: u64, through: u64, encode: Encode) -> Result<Batch> {
        // Sync first. Otherwise a power failure could lose an exported event, and its sequence number would be reused.
        self.log.sync().context("cannot sync the log")?;
        let mut batch = Batch { last_seq: cursor, ..Batch::default() };
        let mut bytes = 0;
        let mut filter = Filter { from_seq: cursor + 1, ..Filter::default() };
        while filter.from_seq <= through {
            let page = match self.log.page(&mut filter, through) {
                Ok(page) => page,
                Err(_) if !batch.records.is_empty() => return Ok(batch),
                Err(error @ error::Error::Damaged { seq }) => {
                    return Ok(Batch {
                        last_seq: seq,
                        has_other_events: true,
                        damage: Some(error.to_string()),
                        ..batch
                    });
                }
                Err(error) => return Err(Error::wrap(error)),
            };
            for event in page {
                let record = encode(&event, &self.mapper.map(&event));
                bytes += record.len();
                if bytes > BATCH_BYTES && !batch.records.is_empty() {
                    return Ok(batch);
                }
                batch.has_other_events |= !matches!(event.kind, Some(Kind::ExportRejected(_)));
                batch.records.push(record);
                batch.last_seq = event.seq;
            }
        }
        Ok(Batch { last_seq: through, ..batch })
    }

    /// Retries until the consumer accepts or rejects the records. If it rejects any, returns how many and why.
    async fn deliver(&self, sink: &mut Sink, records: Vec<Vec<u8>>) -> Option<(u64, String)> {
        let count = records.len() as u64;
        let records = Arc::new(records);
        let mut backoff = INITIAL_BACKOFF;
        loop {
            let (least, why) = match sink.deliver(&records).await {
                Outcome::Delivered => return None,
                Outcome::Rejected(events, why) => return Some((events.unwrap_or(count).min(count), why)),
                Outcome::Retry(asked, why) => (asked.unwrap_or_default().min(MAX_REQUESTED_DELAY), why),
                Outcome::Refused(why) => (DELAY_AFTER_REFUSAL, why),
            };
            self.note_failure(&why);
            // The jitter keeps many hosts from retrying against the same collector at once.
            let jitter = backoff * (getrandom::u32().unwrap_or(0) % 1000) / 2000;
            tokio::time::sleep(least.max(backoff / 2) + jitter).await;
            backoff = MAX_BACKOFF.min(backoff * 2);
        }
    }

    fn note_failure(&self, why: &str) {
        let why = text::printable(&text::clip(why));
        let mut status = lock(&self.status);
        if status.error != why {
            tracing::warn!("export.{}: {why}; its events wait in the log", status.name);
        }
        status.failures += 1;
        status.error = why;
    }

    /// Moves the cursor to `seq` and stores it. With `is_logged`, a rejection is also logged as an event.
    async fn advance(&self, seq: u64, rejection: Option<ExportRejected>, is_logged: bool) {
        if let Some(ExportRejected { exporter, events, error, .. }) = &rejection {
            tracing::error!("export.{exporter}: {events} events up to {seq} are rejected: {}", text::printable(error));
            lock(&self.status).rejected += events;
        }
        let marks = vec![(self.mark.clone(), Some(seq))];
        if is_logged && let Some(rejection) = rejection {
            let event = Event { kind: Some(Kind::ExportRejected(rejection)), ..Event::default() };
            self.log.append_with_retry(vec![event], marks).await;
        } else {
            // Ignore a failure, so that a full disk does not block the export. At worst, the next broker sends some
            // events again.
            let _ = self.log.append_with(Vec::new(), marks).await;
        }
        let mut status = lock(&self.status);
        if !std::mem::take(&mut status.error).is_empty() {
            tracing::info!("export.{} goes on", status.name);
        }
        status.exported_seq = seq;
        status.advanced_unix_nano = clock::now_unix_nano();
    }
}
