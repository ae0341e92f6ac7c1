//! Truncates results to fit a client's limit, and caches the complete ones so that `get_result` can page through them.

pub(crate) mod cut;
mod enrich;
pub(crate) mod page;
pub(crate) mod store;

use crate::context::Entry;
pub use crate::results::enrich::enrich;
use crate::verb::entry;

pub(crate) fn entries() -> Vec<Entry> {
    vec![entry::<page::GetResult>()]
}
