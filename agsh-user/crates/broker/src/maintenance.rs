//! What the broker does once a second: it watches the disk, writes checkpoints, applies retention and frees memory.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use agsh_api::proto::DiskLow;
use agsh_api::proto::event::Kind;
use agsh_api::render;
use agsh_audit::Error;
use agsh_sys::memory;

use crate::broker::Broker;
use crate::log_entry::user_event;
use crate::retention::Pruner;
use crate::summary::{CHECKPOINT_EVENTS, Summary};

const INTERVAL: Duration = Duration::from_secs(1);
/// How often free memory goes back to the kernel.
const TICKS_BETWEEN_TRIMS: u64 = 3;

/// Returns when a log that could only be read has room again. The next broker opens it for writing.
pub(crate) async fn run(broker: Arc<Broker>, mut pruner: Pruner) {
    let (log, mut has_warned, mut last_error) = (&broker.log, false, String::new());
    for tick in 1.. {
        if log.is_unwritable() {
            // Finds out whether there is room again.
            let _ = log.append(Vec::new()).await;
        }
        if log.counts().can_reopen {
            tracing::info!("the log's disk has room again");
            return;
        }
        has_warned = watch_disk(&broker, has_warned).await;
        // One after the other, since a checkpoint must not be made while retention takes a step.
        let done = pruner.enforce(&broker).await.and(write_checkpoints(&broker).await);
        let error = done.err().map(|error| error.to_string()).unwrap_or_default();
        if !error.is_empty() && error != last_error {
            tracing::error!("in the upkeep of the log: {error}");
        }
        last_error = error;
        if tick % TICKS_BETWEEN_TRIMS == 0 {
            log.release_memory();
            memory::trim_heap();
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// Warns once each time that the disk gets low. Returns whether it has warned.
async fn watch_disk(broker: &Broker, has_warned: bool) -> bool {
    let Ok(space) = broker.log.space() else { return has_warned };
    if has_warned || !space.is_low() {
        return has_warned && !space.is_ample();
    }
    tracing::warn!("{}", render::disk_low(space.free_bytes));
    let low = DiskLow { free_bytes: space.free_bytes, total_bytes: space.total_bytes };
    let _ = broker.log.append_eventually(user_event(0, Kind::DiskLow(low))).await;
    true
}

async fn write_checkpoints(broker: &Broker) -> Result<(), Error> {
    for run in broker.runs.live() {
        if run.events_since_checkpoint.load(Ordering::Relaxed) < CHECKPOINT_EVENTS {
            continue;
        }
        run.events_since_checkpoint.store(0, Ordering::Relaxed);
        let (log, run_id) = (broker.log.clone(), run.record().id.to_string());
        let Ok(summary) = tokio::task::spawn_blocking(move || Summary::read(&log, &run_id)).await else { continue };
        // Should the run end just now, the next broker deletes these marks.
        if !run.is_end_logged.load(Ordering::Relaxed) {
            broker.log.append_with(Vec::new(), summary?.checkpoint()).await?;
        }
    }
    Ok(())
}
