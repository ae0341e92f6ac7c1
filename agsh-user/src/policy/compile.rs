//! Fills in the kernel's table.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt as _;

use agsh_common::net::MAX_NET_RULES;
use agsh_common::rights::Rights;
use agsh_common::table::{DEVICE_PROBES, Device, MAX_STATES, MAX_TRANSITIONS, NAME_DECIDED, State, Table};
use zerocopy::FromZeros as _;

use super::automaton::{Automaton, Nfa, StateId, minimize, project};
use super::error::Error;
use super::mounts::Mounts;
use super::sealed::Sealed;

/// Compiles `sealed` for a run that has these mounts.
pub fn compile(sealed: &Sealed, mounts: &Mounts) -> Result<Box<Table>, Error> {
    let automaton = minimize(&project(Nfa::new(sealed, &[])?, mounts)?);
    let limit = MAX_STATES.min(MAX_TRANSITIONS / automaton.stride);
    if automaton.rights.len() > limit {
        return Err(Error::TooComplex { what: "states", limit });
    }
    let mut table = Table::new_box_zeroed().map_err(|_| Error::Invalid("out of memory for the run's table".into()))?;
    fill_states(&mut table, &automaton);
    fill_devices(&mut table, &automaton, sealed, mounts)?;
    table.records = sealed.recording.is_some().into();
    table.resolves = u32::from(!sealed.http.is_empty() || sealed.granted_names().next().is_some());
    for (_, _, rule) in sealed.net_rules() {
        let slot = table.net.get_mut(table.net_len as usize);
        *slot.ok_or(Error::TooComplex { what: "address rules", limit: MAX_NET_RULES })? = rule;
        table.net_len += 1;
    }
    Ok(table)
}

#[expect(clippy::cast_possible_truncation, reason = "`compile` has checked the number of states")]
fn short(state: StateId) -> u16 {
    state as u16
}

#[expect(clippy::cast_possible_truncation, reason = "there are at most 256 classes")]
fn fill_states(table: &mut Table, automaton: &Automaton) {
    table.stride = automaton.stride as u32;
    table.classes = automaton.classes;
    let slash = usize::from(automaton.classes[usize::from(b'/')]);
    // For each state, where a byte of a name can lead.
    let within_name: Vec<Vec<usize>> = (0..automaton.rights.len())
        .map(|state| {
            let mut targets = Vec::new();
            for (class, &next) in automaton.row(state).iter().enumerate() {
                if class != slash && targets.last() != Some(&(next as usize)) {
                    targets.push(next as usize);
                }
            }
            targets
        })
        .collect();
    for (slot, &next) in table.transitions.iter_mut().zip(&automaton.next) {
        let decided = within_name[next as usize] == [next as usize];
        *slot = short(next) | if decided { NAME_DECIDED } else { 0 };
    }

    // The rights common to a path and all that begin with it. They start full and only shrink.
    let mut onward = automaton.rights.clone();
    let common =
        |onward: &[Rights], state: usize| within_name[state].iter().fold(Rights::ALL, |all, &n| all & onward[n]);
    let beneath = |onward: &[Rights], state: usize| common(onward, automaton.row(state)[slash] as usize);
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for state in (0..onward.len()).rev() {
            let rights = onward[state] & common(&onward, state) & beneath(&onward, state);
            changed |= rights != onward[state];
            onward[state] = rights;
        }
    }
    for (state, &rights) in automaton.rights.iter().enumerate() {
        table.states[state] = State { rights, least_beneath: beneath(&onward, state) };
    }
}

fn fill_devices(table: &mut Table, automaton: &Automaton, sealed: &Sealed, mounts: &Mounts) -> Result<(), Error> {
    let mut flags: HashMap<u32, u16> = HashMap::new();
    for mount in &mounts.visible {
        let at_private = sealed.private.iter().any(|dir| dir.as_os_str().as_bytes() == mount.point);
        let private = if at_private && mount.is_tmpfs && mount.root.is_empty() { Device::PRIVATE } else { 0 };
        *flags.entry(mount.device).or_default() |= private | if mount.folds_names { Device::FOLDS_NAMES } else { 0 };
    }
    for &(id, start) in &automaton.starts {
        let slot = (0..DEVICE_PROBES).map(|probe| Device::slot(id, probe)).find(|&slot| table.devices[slot].id == 0);
        let full = || Error::Invalid(format!("a run's table has no room for {} mounted file systems", flags.len()));
        table.devices[slot.ok_or_else(full)?] =
            Device { id, start: short(start), flags: flags.get(&id).copied().unwrap_or(0) };
    }
    Ok(())
}
