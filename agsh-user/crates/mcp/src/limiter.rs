//! Bounds the memory that a client can take up with requests that are not answered yet.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Far more than a run makes at once, so that a client whose calls wait can still cancel them.
const MAX_OPEN_REQUESTS: u32 = 1024;
/// A larger request counts as several.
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
    /// Waits until a request of `bytes` fits.
    pub(crate) async fn acquire(&self, bytes: usize) -> RequestPermit {
        Arc::clone(&self.0).acquire_many_owned(permits_for(bytes)).await.ok()
    }

    /// Waits until every place has been given back.
    pub(crate) async fn wait_until_idle(&self) {
        let _all_permits = self.0.acquire_many(MAX_OPEN_REQUESTS).await;
    }
}

/// Gives back what a request did not need that has turned out to have only `bytes`.
pub(crate) fn shrink(permit: RequestPermit, bytes: usize) -> RequestPermit {
    permit?.split(permits_for(bytes) as usize)
}
