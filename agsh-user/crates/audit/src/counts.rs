//! Counters of what has been logged since the broker started, for metrics. Every label has low cardinality.

use std::collections::BTreeMap;

use agsh_api::proto::Event;
use agsh_api::proto::event::Kind;
use agsh_policy::verbs;

/// The upper bounds of the buckets in the histogram of call durations.
pub const BUCKET_MILLIS: [u64; 7] = [1, 10, 100, 1000, 10_000, 60_000, 600_000];

#[derive(Clone, Default)]
pub struct Counts {
    /// The number of events of each kind.
    pub events: BTreeMap<&'static str, u64>,
    /// The number of calls for each verb and outcome.
    pub calls: BTreeMap<(&'static str, String), u64>,
    /// How many calls took at most each of [`BUCKET_MILLIS`].
    pub calls_within: [u64; BUCKET_MILLIS.len()],
    pub call_nanos: u64,
    /// The number of denials for each operation, excluding quiet ones.
    pub denials: BTreeMap<String, u64>,
    pub lost: u64,
    /// For each exporter, the number of events that were pruned before it exported them.
    pub pruned_unexported: BTreeMap<String, u64>,
    pub denials_by_source: BTreeMap<String, u64>,
    /// What runs that observe would have been denied, by operation.
    pub observed: BTreeMap<String, u64>,
    pub write_failures: u64,
    /// Why calls and new runs cannot be logged now, if they cannot.
    pub write_error: Option<String>,
    /// The log was opened only for reading, and there is room now to open it for writing.
    pub can_reopen: bool,
}

impl Counts {
    pub fn add(&mut self, event: &Event) {
        let Some(kind) = &event.kind else { return };
        *self.events.entry(kind.name()).or_default() += 1;
        match kind {
            Kind::CallEnded(call) => {
                // An agent can call any name, so unknown verbs share one label.
                let verb = verbs::names().find(|verb| *verb == call.verb).unwrap_or("unknown");
                *self.calls.entry((verb, call.outcome.clone())).or_default() += 1;
                self.call_nanos = self.call_nanos.saturating_add(call.duration_nanos);
                for (count, millis) in self.calls_within.iter_mut().zip(BUCKET_MILLIS) {
                    *count += u64::from(call.duration_nanos <= millis * 1_000_000);
                }
            }
            Kind::EventsLost(lost) => self.lost += lost.denied + lost.allowed,
            Kind::LogPruned(pruned) => {
                for unexported in &pruned.unexported {
                    *self.pruned_unexported.entry(unexported.exporter.clone()).or_default() +=
                        pruned.through_seq + 1 - unexported.from_seq;
                }
            }
            _ => {}
        }
        if let Some(denial) = event.denial() {
            *self.denials.entry(denial.operation.clone()).or_default() += 1;
            *self.denials_by_source.entry(denial.source.clone()).or_default() += 1;
        }
        if let Some(denial) = kind.would_deny() {
            *self.observed.entry(denial.operation.clone()).or_default() += 1;
        }
    }
}
