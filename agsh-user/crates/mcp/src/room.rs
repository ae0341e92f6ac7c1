//! Bounds the memory that a client can take up with requests that are not answered yet.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Far more than a run makes at once, so that a client whose calls wait can still cancel them.
const MAX_OPEN_REQUESTS: u32 = 1024;
/// A larger request counts as several.
const BYTES_A_REQUEST: usize = 1 << 20;

pub(crate) struct Room(Arc<Semaphore>);

pub(crate) type Place = Option<OwnedSemaphorePermit>;

impl Default for Room {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_OPEN_REQUESTS as usize)))
    }
}

fn weight(bytes: usize) -> u32 {
    bytes.div_ceil(BYTES_A_REQUEST).try_into().unwrap_or(u32::MAX).clamp(1, MAX_OPEN_REQUESTS)
}

impl Room {
    /// Waits until a request of `bytes` fits.
    pub(crate) async fn take(&self, bytes: usize) -> Place {
        Arc::clone(&self.0).acquire_many_owned(weight(bytes)).await.ok()
    }

    /// Waits until every place has been given back.
    pub(crate) async fn emptied(&self) {
        let _all_permits = self.0.acquire_many(MAX_OPEN_REQUESTS).await;
    }
}

/// Gives back what a request did not need that has turned out to have only `bytes`.
pub(crate) fn shrink(place: Place, bytes: usize) -> Place {
    place?.split(weight(bytes) as usize)
}
