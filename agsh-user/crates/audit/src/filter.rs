//! Says which events a reader wants.

use std::collections::BTreeMap;
use std::ops::Range;

use agsh_api::proto::Event;

use crate::schema::COMMON_KINDS;
use crate::terms;

/// The default is all events.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// The first sequence number wanted.
    pub from_seq: u64,
    pub run_id: Option<String>,
    pub uid: Option<u32>,
    /// Names as in `Kind::NAMES`; empty for all.
    pub kinds: Vec<String>,
    /// In nanoseconds since the Unix epoch.
    pub time: Option<Range<i64>>,
    pub labels: BTreeMap<String, String>,
    /// One of the [names of the event's target](terms::of_target).
    pub target: Option<String>,
    /// Whether to take only the events that have a denial, or would have had.
    pub denied: bool,
}

impl Filter {
    pub(crate) fn takes_all(&self) -> bool {
        self.run_id.is_none() && self.uid.is_none() && self.kinds.is_empty()
    }

    /// Whether none of the log's own indexes leads to just the wanted events.
    pub(crate) fn needs_search(&self) -> bool {
        let has_own_index = match self.kinds.as_slice() {
            [kind] if !COMMON_KINDS.contains(&kind.as_str()) => true,
            kinds => kinds.is_empty() || self.run_id.is_some(),
        };
        !has_own_index || self.time.is_some() || !self.labels.is_empty() || self.target.is_some() || self.denied
    }

    /// Whether the event passes all but `from_seq`.
    pub(crate) fn matches(&self, event: &Event) -> bool {
        let is_kind = |name: &String| event.kind.as_ref().is_some_and(|kind| kind.name() == name);
        let is_about = |wanted: &String| {
            let target = event.kind.as_ref().and_then(|kind| kind.target());
            target.is_some_and(|target| terms::of_target(target).contains(&wanted.as_str()))
        };
        self.run_id.as_ref().is_none_or(|run_id| *run_id == event.run_id)
            && self.uid.is_none_or(|uid| uid == event.uid)
            && (self.kinds.is_empty() || self.kinds.iter().any(is_kind))
            && self.time.as_ref().is_none_or(|time| time.contains(&event.time_unix_nano))
            && self.labels.iter().all(|(key, value)| event.scope.get(key) == Some(value))
            && self.target.as_ref().is_none_or(is_about)
            && (!self.denied || terms::is_denial(event))
    }

    /// Returns groups of terms. An event that matches has a term of each group.
    pub(crate) fn terms(&self) -> Vec<Vec<terms::Term>> {
        let single = (self.target.iter().map(|target| terms::target(target)))
            .chain(self.denied.then(terms::denied))
            .chain(self.run_id.iter().map(|run_id| terms::run(run_id)))
            .chain(self.labels.iter().map(|(key, value)| terms::label(key, value)))
            .chain(self.uid.map(terms::user));
        let kinds: Vec<_> = self.kinds.iter().map(|kind| terms::kind(kind)).collect();
        single.map(|term| vec![term]).chain(Some(kinds).filter(|kinds| !kinds.is_empty())).collect()
    }
}
