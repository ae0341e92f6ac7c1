//! The broker's periodic work: once a second it checks the disk, applies retention, writes checkpoints, looks
//! at the host's policy and frees memory.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use agsh_api::proto::DiskLow;
use agsh_api::proto::event::Kind;
use agsh_api::render;
use agsh_audit::{Error, Log};
use agsh_sys::memory;

use crate::broker::Broker;
use crate::log_entry::user_event;
use crate::retention::Pruner;
use crate::summary::{CHECKPOINT_EVENTS, Summary};

const INTERVAL: Duration = Duration::from_secs(1);
/// How often freed memory is returned to the kernel.
const TICKS_BETWEEN_TRIMS: u64 = 3;

/// Runs the periodic work. Returns only when a log that was opened read-only on a full disk has space again, so that
/// the broker exits and the next one opens the log for writing.
pub(crate) async fn run(broker: Arc<Broker>, mut pruner: Pruner) {
    let log = &broker.log;
    let mut has_warned = false;
    let mut last_error = String::new();
    for tick in 1.. {
        if log.is_unwritable() {
            // An empty write probes whether the disk has space again.
            let _ = log.append(Vec::new()).await;
        }
        if log.counts().can_reopen {
            tracing::info!("the log's disk has room again");
            return;
        }
        has_warned = watch_disk(&broker, has_warned).await;
        // These run in sequence, since a checkpoint must not be made while retention prunes.
        let enforced = pruner.enforce(&broker).await;
        let checkpointed = write_checkpoints(&broker).await;
        let watched = broker.policy_watch.check(&broker.home, &broker.log).await;
        let error = enforced.and(checkpointed).and(watched).err().map(|error| error.to_string()).unwrap_or_default();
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

/// Keeps the log's search index up to date, except while the disk is low on space.
pub(crate) async fn keep_indexed(log: Log) {
    let mut next = 0;
    loop {
        let log = log.clone();
        let extend = move || {
            (log.space().is_ok_and(|space| !space.is_low()) && log.extend_index(&mut next).unwrap_or(true), next)
        };
        let Ok((has_more, after)) = tokio::task::spawn_blocking(extend).await else { return };
        if !has_more || after == next {
            tokio::time::sleep(INTERVAL).await;
        }
        next = after;
    }
}

/// Warns once each time that the disk becomes low on space. Returns the new value of `has_warned`.
async fn watch_disk(broker: &Broker, has_warned: bool) -> bool {
    let Ok(space) = broker.log.space() else { return has_warned };
    if has_warned {
        return !space.is_ample();
    }
    if !space.is_low() {
        return false;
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
        let log = broker.log.clone();
        let run_id = run.record().id.to_string();
        let Ok(summary) = tokio::task::spawn_blocking(move || Summary::read(&log, &run_id)).await else { continue };
        // If the run ends between this check and the write, the next broker deletes the leftover marks.
        if !run.is_end_logged.load(Ordering::Relaxed) {
            broker.log.append_with(Vec::new(), summary?.checkpoint()).await?;
        }
    }
    Ok(())
}
