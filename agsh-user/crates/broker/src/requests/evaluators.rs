//! Builds the evaluators for a run's rights as they are at one time and for one process.

use std::sync::Arc;

use agsh_base::sync::lock;
use agsh_common::marks::Marks;
use agsh_policy::{Causes, Evaluator, Grant, List};
use agsh_sys::clock;

use crate::run::Run;

/// Enough for a run with a few marked programs at once.
const MAX_CACHED: usize = 8;

impl Run {
    /// Returns the grants in force at `nanos` on the boot clock, including those for one command.
    pub(crate) fn grants_at(&self, nanos: u64) -> Vec<Grant> {
        self.requests.grants.borrow().iter().filter(|grant| grant.holds_at(nanos)).cloned().collect()
    }

    /// Returns the evaluator for a process with these marks at `nanos`, or `None` if its layers cannot be worked out.
    pub(crate) fn evaluator_for(&self, nanos: u64, marks: Marks, mut causes: Causes) -> Option<Arc<Evaluator>> {
        let mut grants = self.grants_at(nanos);
        grants.retain(|grant| grant.reaches(marks.serial()) && grant.requested.has_rights());
        while causes.pop_if(|cause| cause.is_none()).is_some() {}
        let has_layers = marks.programs() != 0 || !causes.is_empty();
        let mut cache = lock(&self.requests.evaluator_cache);
        let added_floor = lock(&self.requests.added_floor);
        if grants.is_empty() && added_floor.is_empty() && !has_layers {
            return Some(Arc::clone(&self.base_evaluator));
        }
        let key = (grants, marks.programs(), causes);
        if let Some((_, evaluator)) = cache.iter().find(|(known, _)| *known == key) {
            return Some(Arc::clone(evaluator));
        }
        let (grants, programs, causes) = &key;
        let with = |grants: &[Grant]| {
            let mut sealed = self.record().sealed.widened(grants.iter().map(|grant| &grant.requested));
            sealed.lists.extend(added_floor.iter().cloned());
            Evaluator::in_force(sealed)?.narrowed(*programs, causes)
        };
        // The enforcer has ended a run whose manifest is not valid with the added floor.
        let evaluator =
            with(grants).or_else(|_| with(&[])).or_else(|_| self.base_evaluator.narrowed(*programs, causes));
        let evaluator = Arc::new(evaluator.ok()?);
        cache.truncate(MAX_CACHED - 1);
        cache.push_front((key, Arc::clone(&evaluator)));
        Some(evaluator)
    }

    pub(crate) fn set_grants(&self, grants: Vec<Grant>) {
        self.requests.grants.send_replace(grants);
        self.apply_grants();
    }

    pub(crate) fn set_floor(&self, added: Vec<List>) {
        *lock(&self.requests.added_floor) = added;
        lock(&self.requests.evaluator_cache).clear();
        self.apply_grants();
    }

    /// Brings the evaluator of the run's verbs up to date with its grants and its switches.
    pub(crate) fn apply_grants(&self) {
        let _applying = lock(&self.requests.applying);
        match self.evaluator_for(clock::since_boot_nanos(), Marks::default(), self.switches.causes(0)) {
            Some(evaluator) if Arc::ptr_eq(&evaluator, &self.context.evaluator()) => {}
            Some(evaluator) => self.context.set_evaluator(evaluator),
            None => drop(self.damage.set("agsh cannot work out what this run's switches take away".into())),
        }
    }
}
