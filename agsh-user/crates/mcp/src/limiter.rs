//! Bounds the memory that a client's unanswered requests can use.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Far more than the calls that a run executes concurrently, so that a client can still cancel calls that are queued.
const MAX_OPEN_REQUESTS: u32 = 1024;
/// A request takes one permit for each block of this size.
const BYTES_PER_PERMIT: usize = 1 << 20;

pub(crate) struct RequestLimiter(Arc<Semaphore>);

pub(crate) type RequestPermit = Option<OwnedSemaphorePermit>;

impl Default for RequestLimiter {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_OPEN_REQUESTS as usize)))
    }
}

fn permits_for(bytes: usize) -> u32 {
    bytes.div_ceil(BYTES_PER_PERMIT).try_into().unwrap_or(u32::MAX).clamp(1, MAX_OPEN_REQUESTS)
}

impl RequestLimiter {
    /// Waits until there are enough permits for a request of `bytes`.
    pub(crate) async fn acquire(&self, bytes: usize) -> RequestPermit {
        Arc::clone(&self.0).acquire_many_owned(permits_for(bytes)).await.ok()
    }

    /// Waits until every permit has been released.
    pub(crate) async fn wait_until_idle(&self) {
        let _all_permits = self.0.acquire_many(MAX_OPEN_REQUESTS).await;
    }
}

/// Releases the excess permits of a request whose actual size turned out to be `bytes`.
pub(crate) fn shrink(permit: RequestPermit, bytes: usize) -> RequestPermit {
    permit?.split(permits_for(bytes) as usize)
}
