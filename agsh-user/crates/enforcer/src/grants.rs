//! Changes the grants of a live run.
//!
//! The broker says what was approved, but is not trusted with the limits. The floor, the ceiling and the rights of a
//! child's parent are applied here again.

use std::collections::BTreeSet;
use std::sync::Arc;

use agsh_base::error::{Error, Result};
use agsh_base::sync::lock;
use agsh_common::marks::{MAX_SERIAL, command_key};
use agsh_common::table::{Fallback, MAX_FALLBACKS, Table};
use agsh_ipc::batch::Change;
use agsh_ipc::run::{RunId, RunRecord, Tier};
use agsh_policy::{Grant, Mounts, compile, subset};
use agsh_sys::clock;

use crate::notice::Notice;
use crate::state::Enforcer;
use crate::{admission, runtime};

/// How many grants one user's live runs may have. Each takes a table in the kernel, which stays even after the grant
/// has expired, until its run's grants next change.
const MAX_GRANTS_PER_USER: usize = 256;
/// How many of a run's grants may last until it ends. Unlike one that expires, such a grant needs no table of its own.
const MAX_LASTING_GRANTS: usize = 64;
/// How many commands of a run may have rights of their own at once. Each has its own set of tables.
const MAX_COMMAND_GRANTS: usize = 4;

/// Adds or ends a grant. This compiles tables and waits for the kernel, so it must not run on the event loop.
pub(crate) fn change(enforcer: &Enforcer, id: RunId, change: Change) -> Result<()> {
    let record = || enforcer.record(id).ok_or_else(|| Error::new("the run has ended"));
    let user = enforcer.user_state(record()?.uid);
    let _guard = lock(&user.grants_lock);
    // The record is read again, since it may have changed before the lock was taken.
    let old = record()?;
    let mut new = RunRecord::clone(&old);
    let now = clock::since_boot_nanos();
    match change {
        Change::Add(mut grant) => {
            new.grants.retain(|held| held.holds_at(now) && held.id != grant.id);
            grant.since_nanos = now;
            if grant.from_parent {
                // Only a person gives back what a switch has taken.
                grant.requested.gives_back = 0;
            }
            if !grant.requested.command.is_empty() {
                new.last_serial += 1;
                grant.serial = new.last_serial;
            }
            new.grants.push(grant);
            check_newest_grant(enforcer, &mut new, now)?;
            if let Err(error) = commit(enforcer, new) {
                // The grant may be partly in force, so the old record is restored.
                commit_narrowed(enforcer, RunRecord::clone(&old));
                return Err(error);
            }
        }
        Change::End(grant_id) => {
            for grant in new.grants.iter_mut().filter(|grant| grant.id == grant_id) {
                revoke(grant, now);
            }
            commit_narrowed(enforcer, new);
        }
        Change::Throw(index) => {
            let Some(cgroup_id) = old.cgroup_id else { return Ok(()) };
            lock(&enforcer.kernel()?.switches).throw(cgroup_id, index)?;
        }
    }
    Ok(())
}

/// Commits the record of each run with grants or a newer floor again, since earlier services may have died between
/// recording a change and installing its tables. Runs of the bpf tier are left out while the programs are not loaded.
pub(crate) fn finish_interrupted_changes(enforcer: &Enforcer) {
    let is_loaded = lock(&enforcer.kernel).is_some();
    let runs: Vec<_> = lock(&enforcer.live).values().cloned().collect();
    let has_changed = |run: &RunRecord| !run.grants.is_empty() || !run.added_floor.is_empty();
    for run in runs.iter().filter(|run| has_changed(run) && (run.cgroup_id.is_none() || is_loaded)) {
        let user = enforcer.user_state(run.uid);
        let _guard = lock(&user.grants_lock);
        if let Some(current) = enforcer.record(run.id) {
            commit_narrowed(enforcer, RunRecord::clone(&current));
        }
    }
}

fn revoke(grant: &mut Grant, now: u64) {
    if grant.holds_at(now) {
        grant.until_nanos = now;
        grant.revoked = true;
    }
}

/// Checks the last of the record's grants against the limits on grants, the host's policy and the run's tier. A grant
/// that depends on the parent is shortened to the time for which the parent has those rights.
pub(crate) fn check_newest_grant(enforcer: &Enforcer, record: &mut RunRecord, now: u64) -> Result<()> {
    let lasting = record.grants.iter().filter(|grant| grant.until_nanos == u64::MAX && !grant.from_parent).count();
    if record.grants.len() - lasting > MAX_FALLBACKS {
        return Err(Error::new(format!("a run can hold {MAX_FALLBACKS} grants at once; revoke one first")));
    }
    if lasting > MAX_LASTING_GRANTS {
        return Err(Error::new(format!("a run can hold {MAX_LASTING_GRANTS} grants until its end; revoke one first")));
    }
    if record.command_grants_at(now).count() > MAX_COMMAND_GRANTS {
        return Err(Error::new(format!("{MAX_COMMAND_GRANTS} commands of a run can have rights of their own at once")));
    }
    if record.last_serial > MAX_SERIAL {
        return Err(Error::new(format!("a run can have {MAX_SERIAL} commands approved; start a new one")));
    }
    let others = lock(&enforcer.live)
        .values()
        .filter(|run| run.uid == record.uid && run.id != record.id)
        .map(|run| run.grants.len())
        .sum::<usize>();
    if others + record.grants.len() > MAX_GRANTS_PER_USER {
        return Err(Error::new(format!(
            "a user's live runs can have had {MAX_GRANTS_PER_USER} grants; end one of those runs first"
        )));
    }
    let mut widened = record.sealed.widened(record.grants.iter().map(|grant| &grant.requested));
    let user = admission::look_up_user(record.uid, &record.sealed)?;
    admission::apply_floor_and_ceiling(enforcer, &mut widened, &user)?;
    let Some(mut grant) = record.grants.pop() else { return Ok(()) };
    if record.tier == Tier::Landlock && !grant.reaches(0) && grant.requested.has_rights() {
        return Err(Error::new("the landlock tier cannot give a right to one command"));
    }
    if record.tier == Tier::Landlock && grant.requested.needs_kernel() {
        return Err(Error::new("the landlock tier cannot change the files, programs or addresses of a live run"));
    }
    grant.until_nanos = effective_expiry(enforcer, record, &grant, now)?;
    record.grants.push(grant);
    Ok(())
}

/// Returns when `grant` must expire: at its own time, or earlier if it depends on rights that the parent loses sooner.
/// `child.grants` must not include `grant`.
fn effective_expiry(enforcer: &Enforcer, child: &RunRecord, grant: &Grant, now: u64) -> Result<u64> {
    if !grant.from_parent {
        return Ok(grant.until_nanos);
    }
    let parent = child
        .parent_id()
        .and_then(|parent| enforcer.record(parent))
        .ok_or_else(|| Error::new("the run's parent has ended"))?;
    let inherited: Vec<_> = child.grants_at(now).into_iter().filter(|held| held.from_parent).collect();
    let until =
        subset::grant_expiry(&child.sealed, &inherited, &grant.requested, &parent.sealed, &parent.grants_at(now))
            .map_err(Error::wrap)?;
    Ok(until.min(grant.until_nanos))
}

/// Commits a record that may have fewer rights than before, and then shortens or revokes the grants of its descendants
/// that depended on those rights. A run whose record cannot be committed is killed.
pub(crate) fn commit_narrowed(enforcer: &Enforcer, record: RunRecord) {
    let id = record.id;
    if let Err(error) = commit(enforcer, record) {
        tracing::error!("ending run {id}, since a grant cannot be withdrawn: {error}");
        enforcer.notify(Notice::Kill(id));
    }
    let children: Vec<_> = lock(&enforcer.live).values().filter(|run| run.parent_id() == Some(id)).cloned().collect();
    for child in children {
        let mut new = RunRecord::clone(&child);
        let now = clock::since_boot_nanos();
        for mut grant in std::mem::take(&mut new.grants) {
            if grant.holds_at(now) {
                match effective_expiry(enforcer, &new, &grant, now) {
                    Ok(until) => grant.until_nanos = until,
                    Err(_) => revoke(&mut grant, now),
                }
            }
            new.grants.push(grant);
        }
        if new.grants != child.grants {
            commit_narrowed(enforcer, new);
        }
    }
}

/// Stores a run's new record, installs its tables, and tells the broker. The record is written first, so that if the
/// services die before the kernel has the tables, the next services finish the change.
fn commit(enforcer: &Enforcer, record: RunRecord) -> Result<()> {
    let record = Arc::new(record);
    let written = runtime::write_record(&enforcer.home, &record);
    // The record in memory changes even if the write failed, so that a revocation still reaches the run's descendants.
    if let Some(current) = lock(&enforcer.live).get_mut(&record.id) {
        *current = Arc::clone(&record);
    }
    written?;
    install_tables(enforcer, &record)?;
    enforcer.notify(Notice::GrantsChanged(record));
    Ok(())
}

/// Installs the run's table for the present, and one table for each time at which a grant expires. The hooks pick the
/// current one by the clock, so grants expire even while the services are down.
pub(crate) fn install_tables(enforcer: &Enforcer, record: &RunRecord) -> Result<()> {
    let Some(cgroup_id) = record.cgroup_id else { return Ok(()) };
    let kernel = enforcer.kernel()?;
    let now = clock::since_boot_nanos();
    let mounts = Mounts::parse(&record.mountinfo).map_err(Error::wrap)?;
    let expiries = record.grants_at(now).into_iter().map(|grant| grant.until_nanos);
    let expiries: BTreeSet<_> = expiries.filter(|&until| until != u64::MAX).collect();
    let tables_with = |command: Option<&Grant>| -> Result<_> {
        let table_at = |nanos| {
            let grants = record.grants_at(nanos).into_iter().chain(command);
            let widened = record.with_current_floor().widened(grants.map(|grant| &grant.requested));
            compile::compile(&widened, &mounts).map_err(Error::wrap)
        };
        let expiries = expiries.range(..command.map_or(u64::MAX, |grant| grant.until_nanos));
        let later = expiries.map(|&expiry| Ok((expiry, table_at(expiry)?))).collect::<Result<Vec<_>>>()?;
        Ok((table_at(now)?, later))
    };
    let mut keys = vec![cgroup_id];
    for grant in record.command_grants_at(now) {
        let (mut current, later) = tables_with(Some(grant))?;
        if let Some(slot) = current.fallbacks.get_mut(later.len()) {
            *slot = Fallback { from_nanos: grant.until_nanos, key: cgroup_id };
        }
        keys.push(command_key(cgroup_id, grant.serial));
        kernel.tables.replace(command_key(cgroup_id, grant.serial), &mut current, &later)?;
    }
    let (mut current, later) = tables_with(None)?;
    current.flags |= if keys.len() > 1 { Table::HAS_COMMANDS } else { 0 };
    kernel.tables.replace(cgroup_id, &mut current, &later)?;
    kernel.tables.retain(cgroup_id, &keys)?;
    lock(&kernel.network).retain(cgroup_id, &keys);

    // A grant that was revoked, or shortened with its parent's, may have allowed addresses that would outlast it.
    if record.grants.iter().any(|grant| grant.revoked || grant.from_parent) {
        lock(&kernel.network).withdraw_granted(cgroup_id)?;
    }
    Ok(())
}
