//! An LRU cache of a run's complete results, which later calls refer to by handle.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use agsh_base::sync::lock;
use serde_json::Value;

use crate::failure::Failure;

/// The limits on one run's cache. The least recently used results are evicted first.
const MAX_CACHED_RESULTS: usize = 64;

const MAX_CACHED_BYTES: usize = 32 << 20;

const HANDLE_PREFIX: &str = "result:";

/// Returns the handle of a call's result. Call ids keep increasing across restarts, so a handle is never reused.
pub(crate) fn handle(call_id: u64) -> String {
    format!("{HANDLE_PREFIX}{call_id}")
}

pub(crate) fn is_handle(text: &str) -> bool {
    text.strip_prefix(HANDLE_PREFIX).is_some_and(|id| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_digit()))
}

pub(crate) struct CachedResult {
    pub handle: String,
    pub whole: Value,
    pub bytes: usize,
    /// The field that `get_result` returns by default: the list, or else the first field that was truncated.
    pub main_field: String,
}

impl CachedResult {
    pub(crate) fn field(&self, field: &str) -> Option<&Value> {
        if field.is_empty() { Some(&self.whole) } else { self.whole.pointer(&format!("/{field}")) }
    }

    pub(crate) fn list(&self) -> Option<&Vec<Value>> {
        self.field(&self.main_field)?.as_array()
    }
}

#[derive(Default)]
pub(crate) struct ResultCache(Mutex<VecDeque<Arc<CachedResult>>>);

impl ResultCache {
    pub(crate) fn insert(&self, new: CachedResult) {
        let mut cache = lock(&self.0);
        while cache.len() >= MAX_CACHED_RESULTS
            || (!cache.is_empty()
                && cache.iter().map(|entry| entry.bytes).sum::<usize>() + new.bytes > MAX_CACHED_BYTES)
        {
            cache.pop_front();
        }
        cache.push_back(Arc::new(new));
    }

    pub(crate) fn get(&self, handle: &str) -> Result<Arc<CachedResult>, Failure> {
        let mut cache = lock(&self.0);
        let found = cache.iter().position(|entry| entry.handle == handle).and_then(|index| cache.remove(index));
        let found = found.ok_or_else(|| {
            Failure::Error(format!(
                "no result has the handle {handle}. A run keeps its last {MAX_CACHED_RESULTS}, up to {} MiB, until \
                 agsh's services restart; repeat the call that gave it",
                MAX_CACHED_BYTES >> 20
            ))
        })?;
        cache.push_back(Arc::clone(&found));
        Ok(found)
    }
}
