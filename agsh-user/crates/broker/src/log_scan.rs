//! Reads a range of the log, skipping damaged events.

use agsh_api::proto::Event;
use agsh_audit::{Error, Filter, Log};

/// Calls `visit` on each readable event that passes `filter`, up to number `through`, until it returns false. Returns
/// the numbers of the damaged events that were skipped.
pub(crate) fn for_each_event(
    log: &Log,
    mut filter: Filter,
    through: u64,
    mut visit: impl FnMut(&Event) -> bool,
) -> Result<Vec<u64>, Error> {
    let mut damaged = Vec::new();
    while filter.from_seq <= through {
        match log.page(&mut filter, through) {
            Err(Error::Damaged { seq }) => {
                damaged.push(seq);
                filter.from_seq = seq + 1;
            }
            page => {
                if !page?.iter().all(&mut visit) {
                    break;
                }
            }
        }
    }
    Ok(damaged)
}
