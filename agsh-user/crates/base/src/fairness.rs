//! Quotas and rate limits, which keep one caller from using up the broker's resources.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::sync::lock;

/// The party that a quota is charged to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Holder {
    User(u32),
    /// A client on another host.
    Address(IpAddr),
}

type Held = Arc<Mutex<HashMap<Holder, usize>>>;

/// Limits how many of a resource, such as connections, are held at once.
pub struct Quota {
    per_holder: usize,
    total: usize,
    held: Held,
}

/// One unit of a [`Quota`], which is released on drop.
pub struct QuotaPermit {
    holder: Holder,
    held: Held,
}

impl Quota {
    /// Allows `per_holder` units for each holder and `total` in all. Root is exempt from the total, so that it can
    /// always connect to kill a run.
    pub fn new(per_holder: usize, total: usize) -> Self {
        Self { per_holder, total, held: Held::default() }
    }

    pub fn take(&self, holder: Holder) -> Option<QuotaPermit> {
        let mut held = lock(&self.held);
        let own = held.get(&holder).copied().unwrap_or(0);
        if own >= self.per_holder || (holder != Holder::User(0) && held.values().sum::<usize>() >= self.total) {
            return None;
        }
        held.insert(holder, own + 1);
        Some(QuotaPermit { holder, held: self.held.clone() })
    }
}

impl Drop for QuotaPermit {
    fn drop(&mut self) {
        let mut held = lock(&self.held);
        if let Some(own @ 2..) = held.remove(&self.holder) {
            held.insert(self.holder, own - 1);
        }
    }
}

/// A rate limiter that allows each key a fixed number of operations in a window of one minute.
pub struct Throttle<K> {
    per_minute: u32,
    /// The start of each key's current window, and its count in that window.
    windows: Mutex<HashMap<K, (Instant, u32)>>,
}

impl<K: Eq + Hash> Throttle<K> {
    pub fn new(per_minute: u32) -> Self {
        Self { per_minute, windows: Mutex::default() }
    }

    pub fn try_acquire(&self, key: K, now: Instant) -> bool {
        let mut windows = lock(&self.windows);
        windows.retain(|_, (start, _)| now.duration_since(*start) < Duration::from_mins(1));
        let (_, count) = windows.entry(key).or_insert((now, 0));
        *count = count.saturating_add(1);
        *count <= self.per_minute
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_at_the_limit_does_not_stop_another_and_nobody_stops_root() {
        let quota = Quota::new(2, 3);
        let take = |uid| quota.take(Holder::User(uid));
        let first = take(1).unwrap();
        let _second = take(1).unwrap();
        assert!(take(1).is_none());
        let _other = take(2).unwrap();
        assert!(take(3).is_none());
        assert!(take(0).is_some());
        drop(first);
        assert!(take(1).is_some());
    }

    #[test]
    fn each_key_has_its_own_count_which_starts_again_after_a_minute() {
        let throttle = Throttle::new(2);
        let start = Instant::now();
        let tries = [('a', 0), ('a', 1), ('a', 59), ('b', 59), ('a', 60)];
        let allowed = tries.map(|(key, second)| throttle.try_acquire(key, start + Duration::from_secs(second)));
        assert_eq!(allowed, [true, true, false, true, true]);
    }
}
