//! Has the enforcer sign the log's head: once a minute while there are new events, and after each run's end.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use agsh_api::proto::HeadSigned;
use agsh_api::proto::event::Kind;
use agsh_base::error::{Context as _, Error, Result};
use agsh_ipc::signing::{Link, SignedHead};

use crate::broker::Broker;
use crate::log_entry::{LogEntry, user_event};
use crate::marks;

const INTERVAL: Duration = Duration::from_mins(1);
/// Each signature waits for the disk, so runs that end in quick succession share one.
const DELAY: Duration = Duration::from_millis(500);

pub(crate) async fn keep_signed(broker: Arc<Broker>) {
    let mut has_failed = false;
    loop {
        let signed = if tokio::time::timeout(INTERVAL, broker.signing.wake.notified()).await.is_ok() {
            tokio::time::sleep(DELAY).await;
            sign_if_due(&broker).await
        } else {
            sign(&broker).await
        };
        if !has_failed && let Err(error) = &signed {
            tracing::error!("cannot sign the log: {error}");
        }
        has_failed = signed.is_err();
    }
}

/// Returns once the end of each run so far is signed.
pub(crate) async fn sign_if_due(broker: &Broker) -> Result<()> {
    drop(broker.signing.in_progress.lock().await);
    if broker.signing.is_due.load(Ordering::Relaxed) { sign(broker).await } else { Ok(()) }
}

/// Signs the log as it is now, unless it ends with a signature on the event before.
pub(crate) async fn sign(broker: &Broker) -> Result<()> {
    let _guard = broker.signing.in_progress.lock().await;
    broker.signing.is_due.store(false, Ordering::Relaxed);
    let log = broker.log.clone();
    let seq = *log.committed().borrow();
    let Some(last) = log.event(seq).context("cannot read the log")? else { return Ok(()) };
    if log.is_unwritable() || matches!(&last.kind, Some(Kind::HeadSigned(signed)) if signed.through_seq + 1 == seq) {
        return Ok(());
    }
    let is_pruned = log.last_pruning().context("cannot read the log")?.through_seq != 0;
    // After a power cut, the log must still have what was signed.
    tokio::task::spawn_blocking(move || log.sync())
        .await
        .context("cannot sync the log")?
        .context("cannot sync the log")?;
    broker.enforcer.sign_head(Link { seq, hash: last.hash }, is_pruned).await.map_err(Error::new)
}

/// Adds the event of a signature, unless an earlier broker has logged it.
pub(crate) fn add_signature(broker: &Broker, signed: SignedHead, entry: &mut LogEntry) -> Result<()> {
    let SignedHead { head, previous, unix_nano, may_be_pruned, key_id, signature } = signed;
    if broker.log.mark(marks::SIGNED).context("cannot read the log")? == unix_nano.cast_unsigned() {
        return Ok(());
    }
    let signed = HeadSigned {
        through_seq: head.seq,
        through_hash: head.hash,
        previous_seq: previous.seq,
        previous_hash: previous.hash,
        signed_unix_nano: unix_nano,
        may_be_pruned,
        key_id,
        signature,
    };
    entry.events.push(user_event(0, Kind::HeadSigned(signed)));
    entry.marks.push((marks::SIGNED.into(), Some(unix_nano.cast_unsigned())));
    Ok(())
}
