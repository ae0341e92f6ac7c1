//! Turns the records of the kernel's ring buffer into events, each exactly once.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Event, EventsLost, KernelDenied};
use agsh_base::error::{Context as _, Result};
use agsh_base::sync::lock;
use agsh_base::text;
use agsh_common::event::{Action, Record};
use agsh_egress::Requester;
use agsh_ipc::batch::RawEvent;
use agsh_ipc::run::RunRecord;
use agsh_summaries::{Burst, Bursts};
use agsh_sys::clock;
use agsh_verbs::Observation;
use zerocopy::FromBytes as _;

use crate::broker::Broker;
use crate::explain::{Explained, explain, is_about_a_staged_file, is_from_worker};
use crate::log_entry::{LogEntry, user_event};
use crate::run::Run;
use crate::{execs, marks};

/// The time that explaining one user's events may take in a batch, since it delays everyone's. Past it, rules for paths
/// are not looked up. An ordinary batch takes a hundredth of this.
const EXPLAIN_TIME_PER_USER: Duration = Duration::from_secs(3);

/// Adds the kernel's events that are not logged yet. `in_order` continues from the last batch, and `ahead` holds later
/// events that the enforcer has read ahead for a run that someone waits for.
pub(crate) fn add(
    broker: &Broker,
    ring: u64,
    in_order: &[RawEvent],
    ahead: &[RawEvent],
    entry: &mut LogEntry,
) -> Result<()> {
    let Some(last) = in_order.last() else { return Ok(()) };
    let mark = |name| broker.log.mark(name).context("cannot read the log");
    let logged = if mark(marks::RING)? == ring { mark(marks::RING_POSITION)? } else { 0 };
    entry.marks.push((marks::RING.into(), Some(ring)));
    entry.marks.push((marks::RING_POSITION.into(), Some(last.position.max(logged))));
    let boot_unix_nano = clock::now_unix_nano().saturating_sub_unsigned(clock::since_boot_nanos());
    entry.events.reserve(in_order.len() + ahead.len());
    let mut marked_ahead = BTreeMap::new();
    let mut run: Option<Arc<Run>> = None;
    let mut explain_time: BTreeMap<u32, Duration> = BTreeMap::new();
    let mut timed_kind = |run: &Run, record: &Record, name: &[u8]| {
        let spent = explain_time.entry(run.record().uid).or_default();
        let start = Instant::now();
        let explained = explain(run, record, name, *spent > EXPLAIN_TIME_PER_USER);
        *spent += start.elapsed();
        to_kind(run, record, explained)
    };
    let mut summarizer = lock(&broker.summarizer);
    let mut bursts = Bursts::default();
    let mut over_limit = BTreeMap::new();
    for raw in in_order.iter().chain(ahead).filter(|raw| raw.position > logged) {
        let Ok((record, name)) = Record::read_from_prefix(&raw.bytes) else { continue };
        let time_unix_nano = boot_unix_nano.saturating_add_unsigned(record.time_nanos);
        if record.action == Action::ExecOutside as u8 {
            entry.events.extend(outside_events(&record, name).map(|event| Event { time_unix_nano, ..event }));
            continue;
        }
        let of_record = |run: &RunRecord| run.cgroup_id == Some(record.cgroup_id());
        run = run.filter(|run| of_record(run.record())).or_else(|| broker.runs.find(of_record));
        let is_in_order = summarizer.is_in_order(raw.position, raw.position > last.position);
        let is_unlogged = |run: &&Arc<Run>| {
            raw.position > run.logged_ahead.load(Ordering::Relaxed) && !run.is_end_logged.load(Ordering::Relaxed)
        };
        // The enforcer's own probes belong to no run.
        let Some(run) = run.as_ref().filter(is_unlogged) else {
            summarizer.pass_over(&record, name);
            continue;
        };
        if raw.position > last.position {
            marked_ahead.insert(run.record().id, raw.position);
        }
        if record.action == Action::ExecDetails as u8 {
            lock(&run.execs).add_details(&record, name, &run.mounts);
            continue;
        }
        let change = summarizer.treat(&record, name, is_in_order && may_sum(run, &record));
        let mut is_admitted = || {
            let is_admitted = summarizer.admits(&record);
            if !is_admitted {
                over_limit.entry(run.record().id).or_insert_with(|| (Arc::clone(run), 0)).1 += 1;
            }
            is_admitted
        };
        match change {
            _ if is_about_a_staged_file(run, &record, name) => {}
            Some(change) => bursts.add(&record, name, change, || {
                is_admitted().then(|| {
                    // This keeps the burst's place among the events.
                    entry.events.push(Event { time_unix_nano, ..run.event(lost_allowed(1)) });
                    (Arc::clone(run), entry.events.len() - 1)
                })
            }),
            None if is_admitted() => {
                bursts.interrupt(&record, name);
                let kind = timed_kind(run, &record, name);
                entry.events.extend(kind.map(|kind| Event { time_unix_nano, ..run.event(kind) }));
            }
            None => {}
        }
    }
    for (burst, (run, index)) in bursts.into_vec() {
        let (record, name) = burst.record();
        if let Some(kind) = timed_kind(&run, &record, name) {
            entry.events[index].kind = Some(with_summary(kind, &burst, broker, &run));
        }
    }
    entry.events.extend(over_limit.into_values().map(|(run, count)| run.event(lost_allowed(count))));
    for (id, position) in marked_ahead {
        entry.marks.push((marks::of_run(id, marks::AHEAD), Some(position)));
    }
    Ok(())
}

/// Whether a change may go into a summary. Those of the verbs are few, and each says what an agent meant to do.
fn may_sum(run: &Run, record: &Record) -> bool {
    let sealed = &run.record().sealed;
    sealed.recording.is_none()
        && sealed.observing.is_none()
        && !is_from_worker(run, record)
        && run.mounts.is_local(record.detail)
}

fn with_summary(mut kind: Kind, burst: &Burst<'_>, broker: &Broker, run: &Run) -> Kind {
    if let Kind::KernelAllowed(allowed) = &mut kind
        && !burst.is_single()
    {
        let in_workspace = Path::new(&allowed.target).strip_prefix(&run.record().sealed.workspace).ok();
        let is_redacted = broker.redactor.path_test(run.record());
        let is_secret = |inside: &[u8]| is_redacted(format!("{}/{}", allowed.target, text::from_bytes(inside)));
        allowed.summary = Some(burst.summary(in_workspace, is_secret).into());
        allowed.action = "summary".into();
    }
    kind
}

fn lost_allowed(allowed: u64) -> Kind {
    Kind::EventsLost(EventsLost { denied: 0, allowed })
}

/// Also tells the run's calls of a denial.
fn to_kind(run: &Run, record: &Record, explained: Option<Explained>) -> Option<Kind> {
    Some(match explained {
        Some(Explained::Routine) => return None,
        Some(Explained::Allowed(mut allowed)) => {
            if allowed.action == "exec" {
                allowed.exec = lock(&run.execs).take(record, Some(&allowed.target));
            }
            Kind::KernelAllowed(allowed)
        }
        Some(Explained::Denied { requester, refusal, quiet, recoverable }) => {
            let Requester { process, call_id, command_pid, .. } = requester;
            let exec = if refusal.action == "exec" { lock(&run.execs).take(record, None) } else { None };
            if !quiet {
                let seen =
                    Observation::Denied { origin: record.origin, refusal: Box::new(refusal.clone()), recoverable };
                run.context.observe(Duration::from_nanos(record.time_nanos), seen);
            }
            Kind::KernelDenied(KernelDenied {
                process,
                denial: Some(refusal.into()),
                quiet,
                call_id,
                command_pid,
                exec,
            })
        }
        None => {
            let denied = u64::from(record.flags & Record::DENIED != 0);
            Kind::EventsLost(EventsLost { denied, allowed: 1 - denied })
        }
    })
}

/// Returns the event of an exec outside a run, after one for any that the kernel has dropped before it.
fn outside_events(record: &Record, name: &[u8]) -> impl Iterator<Item = Event> {
    let lost = (record.origin != 0).then(|| user_event(0, lost_allowed(record.origin.into())));
    lost.into_iter().chain(execs::outside(record, name).map(|exec| user_event(record.detail, Kind::ExecOutside(exec))))
}
