//! Recovers the latest state of each request from the log.

use std::collections::BTreeSet;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{self, CapabilityRequest};
use agsh_audit::{Error, Filter, Log};
use agsh_policy::Grant;
use agsh_stores::request_status::{closed, is_open};

const EVENT: &str = "request_changed";

/// How many requests of one run are kept in memory. Older ones are only in the log.
pub(crate) const MAX_KEPT: usize = 256;

/// Collects the latest state of each of the newest requests, from states that arrive newest first.
#[derive(Default)]
pub(crate) struct LatestStates(Vec<CapabilityRequest>);

impl LatestStates {
    /// Adds a state, and returns whether older ones are still needed. The requests behind `grants` are collected
    /// however old they are.
    fn add(&mut self, request: CapabilityRequest, grants: &[Grant]) -> bool {
        let found = &mut self.0;
        if found.iter().all(|known| known.id != request.id)
            && (found.len() < MAX_KEPT || grants.iter().any(|grant| grant.id == request.id))
        {
            found.push(request);
        }
        found.len() < MAX_KEPT || grants.iter().any(|grant| found.iter().all(|known| known.id != grant.id))
    }

    pub(crate) fn of(states: impl Iterator<Item = CapabilityRequest>, grants: &[Grant]) -> Vec<CapabilityRequest> {
        let mut latest = Self::default();
        for request in states {
            if !latest.add(request, grants) {
                break;
            }
        }
        latest.oldest_first()
    }

    fn oldest_first(mut self) -> Vec<CapabilityRequest> {
        self.0.sort_by_key(|request| request.requested_unix_nano);
        self.0
    }
}

/// Reads the latest state of each request whose events pass `filter`, oldest request first.
pub(crate) fn from_log(log: &Log, filter: Filter) -> Result<Vec<CapabilityRequest>, Error> {
    let mut latest = LatestStates::default();
    log.visit_newest_first(&Filter { kinds: vec![EVENT.into()], ..filter }, u64::MAX, |event| match event.kind {
        Some(Kind::RequestChanged(proto::RequestChanged { request: Some(request) })) => latest.add(request, &[]),
        _ => true,
    })?;
    Ok(latest.oldest_first())
}

/// Closes the requests that an ended run has left open. `states` must come newest first.
pub(crate) fn close_open_requests(
    states: impl Iterator<Item = CapabilityRequest>,
) -> impl Iterator<Item = CapabilityRequest> {
    let mut seen = BTreeSet::new();
    states.filter(move |request| seen.insert(request.id.clone())).filter(is_open).map(closed)
}
