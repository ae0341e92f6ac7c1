//! Spreads the work of a large scan over a few threads.

use std::sync::atomic::{AtomicUsize, Ordering};

/// Fewer items than this for each thread are not worth its start.
const ITEMS_PER_THREAD: usize = 32;
/// More threads would only contend for the same directories.
const MAX_THREADS: usize = 8;

/// Applies `work` to each item, and returns the results in the items' order. The calling thread works too, and tells
/// `progress` how many items have been taken.
pub(crate) fn map<T: Sync, R: Send>(
    items: &[T],
    progress: &mut dyn FnMut(usize),
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let take_items = |progress: &mut dyn FnMut(usize)| {
        let mut results = Vec::new();
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else { return results };
            progress(index);
            results.push((index, work(item)));
        }
    };
    let mut threads = (items.len() / ITEMS_PER_THREAD).min(MAX_THREADS);
    if threads > 1 {
        threads = threads.min(std::thread::available_parallelism().map_or(1, usize::from));
    }
    let mut results = std::thread::scope(|scope| {
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, || take_items(&mut |_| {})).ok();
        let helpers: Vec<_> = (1..threads).filter_map(start).collect();
        let mut results = take_items(progress);
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
