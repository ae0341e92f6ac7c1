//! Logs the broker's start and stop, so that the next broker can tell a clean stop from a crash.

use std::collections::BTreeSet;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{self, Event, RequestChanged, RunEnded, ServiceStopped, UncleanStop};
use agsh_api::render;
use agsh_audit::{Error, Log};
use agsh_ipc::ending::Reason;
use agsh_ipc::run::RunId;
use agsh_sys::clock;

use crate::log_entry::{LogEntry, user_event};
use crate::marks;
use crate::requests::history::close_open_requests;
use crate::restore::History;

/// Returns what a new broker logs first: its start, an unclean stop if the last one was, and an end for each run that
/// is open in the log but not in `live`.
pub(crate) fn start(log: &Log, live: &[RunId]) -> Result<LogEntry, Error> {
    let this_boot = clock::boot_id().cast_unsigned();
    let started = Kind::ServiceStarted(proto::ServiceStarted { version: env!("CARGO_PKG_VERSION").into() });
    let mut entry =
        LogEntry { events: vec![user_event(0, started)], marks: vec![(marks::RUNNING.into(), Some(this_boot))] };
    if let boot @ 1.. = log.mark(marks::RUNNING)? {
        let stop = UncleanStop { last_seq: *log.committed().borrow(), rebooted: boot != this_boot };
        tracing::warn!("{}", render::unclean_stop(&stop));
        entry.events.push(user_event(0, Kind::UncleanStop(stop)));
    }
    let live: BTreeSet<_> = live.iter().map(ToString::to_string).collect();
    let of_runs = log.marks(marks::RUNS)?;
    let marked: BTreeSet<_> = of_runs.keys().filter_map(|name| Some(name.split_once('.')?.0)).collect();
    let mut closings = Vec::new();
    for run_id in marked.into_iter().filter(|&run_id| !live.contains(run_id)) {
        if of_runs.contains_key(&format!("{run_id}.{}", marks::OPEN)) {
            let history = History::read(log, run_id)?;
            closings.push((history.events.first().map(|start| start.seq), close(&history)));
        }
        entry.marks.push((marks::of_run(run_id, ""), None));
    }
    // The newest run is closed first, so that a child ends before its parent.
    closings.sort_by_key(|(started, _)| std::cmp::Reverse(*started));
    entry.events.extend(closings.into_iter().flat_map(|(_, events)| events));
    Ok(entry)
}

/// Returns the closing events of a run that the enforcer has no record of, as after a reboot.
fn close(history: &History) -> Vec<Event> {
    let Some(Event { run_id, uid, enforcement, scope, .. }) = history.events.first().cloned() else {
        return Vec::new();
    };
    let blank = Event { run_id, uid, enforcement, scope, ..Event::default() };
    let requests = close_open_requests(history.requests())
        .map(|request| Kind::RequestChanged(RequestChanged { request: Some(request) }));
    let ended = Kind::RunEnded(RunEnded { reason: Reason::Unknown.name().into(), exit_code: None });
    let kinds = history.interruptions().chain(requests).chain([ended]);
    kinds.map(|kind| Event { kind: Some(kind), ..blank.clone() }).collect()
}

/// `reason` is set for a clean stop.
pub(crate) async fn stop(log: &Log, reason: Option<&str>, live_runs: usize) {
    if let Some(reason) = reason {
        let stopped = ServiceStopped { reason: reason.into(), live_runs: live_runs.try_into().unwrap_or(u32::MAX) };
        // If this write fails, the next broker reports an unclean stop.
        let _ = log
            .append_with(vec![user_event(0, Kind::ServiceStopped(stopped))], vec![(marks::RUNNING.into(), None)])
            .await;
    }
    if let Err(error) = log.sync() {
        tracing::error!("cannot sync the log: {error}");
    }
}
