//! A budget of calls or tokens. Whatever a run spends is also charged to the budgets of its ancestors.

use std::sync::{Arc, Mutex};

use agsh_base::sync::lock;

pub struct Budget {
    limit: Option<u64>,
    spent: Mutex<u64>,
    parent: Option<Arc<Budget>>,
}

impl Budget {
    pub fn new(limit: Option<u64>, parent: Option<Arc<Self>>) -> Arc<Self> {
        Arc::new(Self { limit, spent: Mutex::new(0), parent })
    }

    /// Returns this budget and then its ancestors. Locks are always taken in this order, so charges cannot deadlock.
    fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |budget| budget.parent.as_deref())
    }

    /// Charges `amount` to this budget and all its ancestors, or to none. The error is the limit that would be
    /// exceeded.
    pub fn charge(&self, amount: u64) -> Result<(), u64> {
        let mut chain: Vec<_> = self.chain().map(|budget| (budget.limit, lock(&budget.spent))).collect();
        let short = chain.iter().find_map(|(limit, spent)| limit.filter(|&limit| spent.saturating_add(amount) > limit));
        if let Some(limit) = short {
            return Err(limit);
        }
        for (_, spent) in &mut chain {
            **spent = spent.saturating_add(amount);
        }
        Ok(())
    }

    /// Records `amount` as already spent, in this budget and its ancestors, even if that exceeds a limit.
    pub fn restore(&self, amount: u64) {
        for budget in self.chain() {
            let mut spent = lock(&budget.spent);
            *spent = spent.saturating_add(amount);
        }
    }

    /// Refunds a charge that was too high an estimate, or that was made for work that did not happen.
    pub fn refund(&self, amount: u64) {
        for mut spent in self.chain().map(|budget| lock(&budget.spent)) {
            *spent = spent.saturating_sub(amount);
        }
    }

    /// Returns the limit of the budget in the chain that has the least left.
    pub(crate) fn tightest(&self) -> Option<u64> {
        let limited = self.chain().filter_map(|budget| Some((budget.limit?, *lock(&budget.spent))));
        limited.min_by_key(|(limit, spent)| limit.saturating_sub(*spent)).map(|(limit, _)| limit)
    }

    /// Returns the amount spent, including what descendants have spent.
    pub fn spent(&self) -> u64 {
        *lock(&self.spent)
    }

    /// Returns how much can still be charged, or `None` if no budget in the chain has a limit.
    pub fn left(&self) -> Option<u64> {
        self.chain().filter_map(|budget| Some(budget.limit?.saturating_sub(*lock(&budget.spent)))).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_charge_is_taken_from_the_whole_chain_or_not_at_all() {
        let parent = Budget::new(Some(5), None);
        let [tight, free] = [Some(2), None].map(|limit| Budget::new(limit, Some(Arc::clone(&parent))));
        assert_eq!((tight.charge(3), parent.left()), (Err(2), Some(5)));
        assert_eq!((free.charge(4), tight.left()), (Ok(()), Some(1)));
        assert_eq!((tight.charge(2), tight.charge(1), free.charge(1)), (Err(5), Ok(()), Err(5)));
    }

    #[test]
    fn charges_from_many_threads_never_overdraw() {
        let parent = Budget::new(Some(1000), None);
        let draw = || {
            let child = Budget::new(None, Some(Arc::clone(&parent)));
            (0..1000).filter(|_| child.charge(1).is_ok()).count()
        };
        let spent = std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(draw)).map(|one| one.join().unwrap()));
        assert_eq!(spent.iter().sum::<usize>(), 1000);
    }
}
