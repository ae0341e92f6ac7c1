//! Counts what each user holds, so that one cannot use up the door for the others.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

type Held = Arc<Mutex<HashMap<u32, usize>>>;

pub struct Quota {
    each: usize,
    total: usize,
    held: Held,
}

/// One unit of a quota, given back when it is dropped.
pub struct Share {
    uid: u32,
    held: Held,
}

impl Quota {
    /// At most `each` for a user and `total` in all. Root is outside the total, so it can always get in to end a run.
    pub fn new(each: usize, total: usize) -> Self {
        Self { each, total, held: Held::default() }
    }

    pub fn take(&self, uid: u32) -> Option<Share> {
        let mut held = self.held.lock().unwrap_or_else(PoisonError::into_inner);
        let own = held.get(&uid).copied().unwrap_or(0);
        if own >= self.each || (uid != 0 && held.values().sum::<usize>() >= self.total) {
            return None;
        }
        held.insert(uid, own + 1);
        Some(Share { uid, held: self.held.clone() })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut held = self.held.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(own @ 2..) = held.remove(&self.uid) {
            held.insert(self.uid, own - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_at_the_limit_does_not_stop_another_and_nobody_stops_root() {
        let quota = Quota::new(2, 3);
        let (first, _second) = (quota.take(1).unwrap(), quota.take(1).unwrap());
        assert!(quota.take(1).is_none());
        let _other = quota.take(2).unwrap();
        assert!(quota.take(3).is_none());
        assert!(quota.take(0).is_some());
        drop(first);
        assert!(quota.take(1).is_some());
    }
}
