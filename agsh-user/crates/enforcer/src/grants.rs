//! Changes what a live run holds. The broker says what was approved; the floor, the ceiling and a child's
//! parent are applied here again.

use std::sync::Arc;

use agsh_base::error::{Error, Result};
use agsh_base::sync::lock;
use agsh_common::table::MAX_FALLBACKS;
use agsh_ipc::batch::Change;
use agsh_ipc::run::{RunId, RunRecord, Tier};
use agsh_policy::{Grant, Host, Mounts, compile, error, subset};
use agsh_sys::clock;

use crate::event_loop::Notice;
use crate::state::Enforcer;
use crate::{launch, runtime};

/// Each takes a table in the kernel, which stays until its run's grants next change.
const MAX_GRANTS_OF_A_USER: usize = 256;

#[expect(clippy::needless_pass_by_value, reason = "it is for `map_err`")]
fn refused(error: error::Error) -> Error {
    Error::new(error.to_string())
}

/// It compiles tables and waits for the kernel, so it has a thread to itself.
pub(crate) fn change(enforcer: &Enforcer, id: RunId, change: Change) -> Result<()> {
    let record = || enforcer.record(id).ok_or_else(|| Error::new("the run has ended"));
    let turns = enforcer.turns(record()?.uid);
    let _turn = lock(&turns.granting);
    let old = record()?;
    let (mut new, now) = (RunRecord::clone(&old), clock::since_boot_nanos());
    match change {
        Change::Add(mut grant) => {
            new.grants.retain(|held| held.holds_at(now) && held.id != grant.id);
            grant.since_nanos = now;
            new.grants.push(grant);
            admit(enforcer, &mut new, now)?;
            store(enforcer, new).inspect_err(|_| narrow(enforcer, RunRecord::clone(&old)))
        }
        Change::End(grant_id) => {
            new.grants.iter_mut().filter(|grant| grant.id == grant_id).for_each(|grant| end(grant, now));
            narrow(enforcer, new);
            Ok(())
        }
    }
}

/// The last services may have died between recording a change of grants and making it. Runs of the bpf tier are left
/// out while the programs are not loaded.
pub(crate) fn finish_changes(enforcer: &Enforcer) {
    let is_loaded = lock(&enforcer.kernel).is_some();
    let runs: Vec<_> = lock(&enforcer.live).values().cloned().collect();
    for run in runs.iter().filter(|run| !run.grants.is_empty() && (run.cgroup_id.is_none() || is_loaded)) {
        let turns = enforcer.turns(run.uid);
        let _turn = lock(&turns.granting);
        if let Some(current) = enforcer.record(run.id) {
            narrow(enforcer, RunRecord::clone(&current));
        }
    }
}

fn end(grant: &mut Grant, now: u64) {
    if grant.holds_at(now) {
        (grant.until_nanos, grant.revoked) = (now, true);
    }
}

/// Checks the last of the record's grants, and shortens it to what its parent can give.
pub(crate) fn admit(enforcer: &Enforcer, record: &mut RunRecord, now: u64) -> Result<()> {
    if record.grants.len() > MAX_FALLBACKS {
        return Err(Error::new(format!("a run can hold {MAX_FALLBACKS} grants at once; revoke one first")));
    }
    let others = lock(&enforcer.live)
        .values()
        .filter(|run| run.uid == record.uid && run.id != record.id)
        .map(|run| run.grants.len())
        .sum::<usize>();
    if others + record.grants.len() > MAX_GRANTS_OF_A_USER {
        return Err(Error::new(format!(
            "a user's live runs can have had {MAX_GRANTS_OF_A_USER} grants; end one of those runs first"
        )));
    }
    let mut widened = record.sealed.widened(record.grants.iter().map(|grant| &grant.wish));
    let home = launch::account(record.uid, &record.sealed)?.1;
    Host::load(&enforcer.home).and_then(|host| host.admit(&mut widened, &home, &enforcer.home)).map_err(refused)?;
    let Some(mut grant) = record.grants.pop() else { return Ok(()) };
    if record.tier == Tier::Landlock && grant.wish.needs_the_kernel() {
        return Err(Error::new("the landlock tier cannot change the files, programs or addresses of a live run"));
    }
    grant.until_nanos = lasts(enforcer, record, &grant, now)?;
    record.grants.push(grant);
    Ok(())
}

/// `child` does not have `grant` yet.
fn lasts(enforcer: &Enforcer, child: &RunRecord, grant: &Grant, now: u64) -> Result<u64> {
    if !grant.from_parent {
        return Ok(grant.until_nanos);
    }
    let parent = child
        .parent_id()
        .and_then(|parent| enforcer.record(parent))
        .ok_or_else(|| Error::new("the run's parent has ended"))?;
    let until = subset::lasts(
        &child.sealed,
        &child.grants_at(now).into_iter().filter(|lent| lent.from_parent).collect::<Vec<_>>(),
        &grant.wish,
        &parent.sealed,
        &parent.grants_at(now),
    )
    .map_err(refused)?;
    Ok(until.min(grant.until_nanos))
}

/// Stores a record that holds less than before, and takes from its descendants what rested on that. A run
/// that cannot be narrowed is killed.
pub(crate) fn narrow(enforcer: &Enforcer, record: RunRecord) {
    let id = record.id;
    if let Err(error) = store(enforcer, record) {
        tracing::error!("ending run {id}, since a grant cannot be withdrawn: {error}");
        enforcer.notify(Notice::Unholdable(id));
    }
    let children: Vec<_> = lock(&enforcer.live).values().filter(|run| run.parent_id() == Some(id)).cloned().collect();
    for child in children {
        let (mut new, now) = (RunRecord::clone(&child), clock::since_boot_nanos());
        for mut grant in std::mem::take(&mut new.grants) {
            match grant.holds_at(now).then(|| lasts(enforcer, &new, &grant, now)) {
                Some(Ok(until)) => grant.until_nanos = until,
                _ => end(&mut grant, now),
            }
            new.grants.push(grant);
        }
        if new.grants != child.grants {
            narrow(enforcer, new);
        }
    }
}

/// The record comes first. Services that die before the kernel has it leave the next ones to finish.
fn store(enforcer: &Enforcer, record: RunRecord) -> Result<()> {
    let record = Arc::new(record);
    let written = runtime::write_record(&enforcer.home, &record);
    lock(&enforcer.live).entry(record.id).and_modify(|held| *held = Arc::clone(&record));
    written.and_then(|()| install(enforcer, &record))?;
    enforcer.notify(Notice::Regranted(record));
    Ok(())
}

/// Gives the kernel a table for now, and one for each time at which a grant ends.
pub(crate) fn install(enforcer: &Enforcer, record: &RunRecord) -> Result<()> {
    let Some(run) = record.cgroup_id else { return Ok(()) };
    let (kernel, now) = (enforcer.kernel()?, clock::since_boot_nanos());
    let mounts = Mounts::parse(&record.mountinfo).map_err(refused)?;
    let table_at = |nanos| {
        compile::compile(&record.sealed.widened(record.grants_at(nanos).into_iter().map(|grant| &grant.wish)), &mounts)
            .map_err(refused)
    };
    let mut ends: Vec<_> =
        record.grants_at(now).iter().map(|grant| grant.until_nanos).filter(|&end| end != u64::MAX).collect();
    ends.sort_unstable();
    ends.dedup();
    let later = ends.into_iter().map(|end| Ok((end, table_at(end)?))).collect::<Result<Vec<_>>>()?;
    kernel.tables.replace(run, &mut *table_at(now)?, &later)?;
    if record.grants.iter().any(|grant| grant.revoked || grant.from_parent) {
        lock(&kernel.names).withdraw_granted(run)?;
    }
    Ok(())
}
