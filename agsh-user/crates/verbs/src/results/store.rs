//! An LRU cache of a run's complete results, which later calls refer to by handle.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use agsh_base::sync::lock;
use serde_json::Value;

use crate::failure::Failure;

/// What the broker keeps for one run. The results that were used longest ago go first.
const MAX_KEPT_RESULTS: usize = 64;

const MAX_KEPT_BYTES: usize = 32 << 20;

const HANDLE_PREFIX: &str = "result:";

/// Call ids go on after a restart, so a handle never comes to mean another result.
pub(crate) fn handle(call_id: u64) -> String {
    format!("{HANDLE_PREFIX}{call_id}")
}

pub(crate) fn is_handle(text: &str) -> bool {
    text.strip_prefix(HANDLE_PREFIX).is_some_and(|id| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_digit()))
}

pub(crate) struct Kept {
    pub handle: String,
    pub whole: Value,
    pub bytes: usize,
    /// What `get_result` gives unasked: the list, or else the first field that was cut.
    pub main_field: String,
}

impl Kept {
    pub(crate) fn field(&self, field: &str) -> Option<&Value> {
        if field.is_empty() { Some(&self.whole) } else { self.whole.pointer(&format!("/{field}")) }
    }

    pub(crate) fn list(&self) -> Option<&Vec<Value>> {
        self.field(&self.main_field)?.as_array()
    }
}

#[derive(Default)]
pub(crate) struct Results(Mutex<VecDeque<Arc<Kept>>>);

impl Results {
    pub(crate) fn keep(&self, new: Kept) {
        let mut kept = lock(&self.0);
        while kept.len() >= MAX_KEPT_RESULTS
            || (!kept.is_empty() && kept.iter().map(|one| one.bytes).sum::<usize>() + new.bytes > MAX_KEPT_BYTES)
        {
            kept.pop_front();
        }
        kept.push_back(Arc::new(new));
    }

    pub(crate) fn get(&self, handle: &str) -> Result<Arc<Kept>, Failure> {
        let mut kept = lock(&self.0);
        let found = kept.iter().position(|one| one.handle == handle).and_then(|index| kept.remove(index));
        let found = found.ok_or_else(|| {
            Failure::Error(format!(
                "no result has the handle {handle}. A run keeps its last {MAX_KEPT_RESULTS}, up to {} MiB, until \
                 agsh's services restart; repeat the call that gave it",
                MAX_KEPT_BYTES >> 20
            ))
        })?;
        kept.push_back(Arc::clone(&found));
        Ok(found)
    }
}
