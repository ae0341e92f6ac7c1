//! Runs reads of the log on blocking threads, and limits them so that no user can hold up the others.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::{Arc, Mutex};

use agsh_api::proto::VerifyResponse;
use agsh_audit::{Error, Log, PublicKey};
use agsh_base::error::Context as _;
use agsh_base::fairness::{Holder, Quota, QuotaPermit};
use agsh_base::sync::lock;
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::Stream;

use crate::error::ControlError;

/// Streams are limited because one whose client has stopped reading holds three pages of events and its connection's
/// send buffer.
pub const STREAMS_PER_USER: usize = 64;
const MAX_STREAMS: usize = 256;
/// Each read of the log takes a thread and a database connection.
const MAX_CONCURRENT_READS: usize = 4;

pub type EventStream<T> = Pin<Box<dyn Stream<Item = Result<T, ControlError>> + Send>>;
pub(crate) type StreamSender<T> = mpsc::Sender<Result<T, ControlError>>;

pub(crate) struct LogReaders {
    log: Log,
    streams: Quota,
    reads: Arc<Semaphore>,
    /// One permit for each user, taken before queueing for `reads`, so that no user can fill that queue.
    user_permits: Mutex<BTreeMap<u32, Arc<Semaphore>>>,
    /// Verifications run one at a time, since each reads the whole log and any user may request one.
    verifications: Arc<Semaphore>,
}

impl LogReaders {
    pub(crate) fn new(log: &Log) -> Self {
        Self {
            log: log.clone(),
            streams: Quota::new(STREAMS_PER_USER, MAX_STREAMS),
            user_permits: Mutex::default(),
            reads: Semaphore::new(MAX_CONCURRENT_READS).into(),
            verifications: Semaphore::new(1).into(),
        }
    }

    /// Counts one more open stream of `uid`, until the result is dropped.
    pub(crate) fn reserve_stream(&self, uid: u32) -> Result<QuotaPermit, ControlError> {
        self.streams.take(Holder::User(uid)).ok_or_else(|| {
            ControlError::Exhausted(format!(
                "too many streams are open: the limit is {STREAMS_PER_USER} for a user and {MAX_STREAMS} in all"
            ))
        })
    }

    /// Runs `work` on a blocking thread, as a read that counts against `uid`.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        uid: u32,
        work: impl FnOnce(&Log) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, ControlError> {
        let log = self.log.clone();
        let user_semaphore =
            Arc::clone(lock(&self.user_permits).entry(uid).or_insert_with(|| Semaphore::new(1).into()));
        let user_permit = user_semaphore.acquire_owned().await.context("cannot wait for the log")?;
        run_blocking(&self.reads, move || {
            let _user_permit = user_permit;
            work(&log)
        })
        .await
    }

    /// Verifies the log's hash chain, its signatures by `key` and, if `expected` is given, that the event with that
    /// number has that hash.
    pub(crate) async fn verify(
        &self,
        expected: Option<(u64, [u8; 32])>,
        key: Option<PublicKey>,
    ) -> Result<VerifyResponse, ControlError> {
        let log = self.log.clone();
        run_blocking(&self.verifications, move || log.verify(expected, key.as_ref())).await
    }
}

/// Runs blocking work on the log with a permit from `semaphore`. The permit is held until the work ends, even if the
/// caller is cancelled first.
async fn run_blocking<T: Send + 'static>(
    semaphore: &Arc<Semaphore>,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, ControlError> {
    let permit = semaphore.clone().acquire_owned().await.context("cannot wait for the log")?;
    let task = tokio::task::spawn_blocking(move || {
        let _guard = permit;
        work()
    });
    Ok(task.await.context("cannot read the log")??)
}
