//! Builds a manifest's automata, and writes them and its address rules into the kernel's table.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::ffi::OsStrExt as _;
use std::path::Path;
use std::sync::Arc;

use agsh_common::layers::Label;
use agsh_common::net::MAX_NET_RULES;
use agsh_common::rights::Rights;
use agsh_common::table::{DEVICE_PROBES, Device, MAX_STATES, MAX_TRANSITIONS, NAME_DECIDED, State, Table};
use zerocopy::{FromZeros as _, IntoBytes as _};

use crate::compile::automaton::dense::Automaton;
use crate::compile::automaton::minimize::minimize;
use crate::compile::automaton::nfa::Nfa;
use crate::compile::automaton::project::project;
use crate::compile::automaton::state_id::StateId;
use crate::compile::layers::LayerAutomaton;
use crate::compile::mounts::{Mounts, STAND_INS};
use crate::error::Error;
use crate::model::rules::{Author, Kind, List, Rule};
use crate::model::sealed::SealedManifest;

/// Compiles `sealed` for a run that has these mounts.
pub fn compile(sealed: &SealedManifest, mounts: &Mounts) -> Result<Box<Table>, Error> {
    let compiled = Compiled { sealed, mounts, paths: Arc::new(PackedAutomaton::new(sealed, &mounts.renumbered())?) };
    let mut table = Table::new_box_zeroed().map_err(|_| Error::Invalid("out of memory for the run's table".into()))?;
    compiled.fill(&mut table)?;
    Ok(table)
}

/// The path automata, in the encoding that [`Table`] uses.
pub(crate) struct PackedAutomaton {
    stride: u32,
    classes: [u8; 256],
    states: Vec<State>,
    transitions: Vec<u16>,
    /// Each device's start state. The device numbers are those of [`Mounts::renumbered`].
    starts: Vec<(u32, StateId)>,
    /// Each device's start state in the automaton of the guards.
    guard_starts: Vec<(u32, StateId)>,
    /// Each device's start state in the automaton of [`Device::DECLARED`], if the run needs one and the table has room.
    declared_starts: Vec<(u32, StateId)>,
    layer_starts: Vec<(u32, StateId)>,
    labels: Vec<Label>,
    /// Whether a layer takes some read, or some read throws a switch.
    layers_concern_reads: bool,
}

/// A manifest and its mounts with their automaton, ready to be written into a table.
pub struct Compiled<'a> {
    pub(crate) sealed: &'a SealedManifest,
    pub(crate) mounts: &'a Mounts,
    pub(crate) paths: Arc<PackedAutomaton>,
}

/// A cache key for a table. Equal keys mean equal tables.
pub struct TableInputs {
    /// Compared by pointer. An automaton is built for one manifest and one set of mounts, so it identifies both, except
    /// for the device numbers.
    paths: Arc<PackedAutomaton>,
    devices: Vec<u32>,
}

impl PartialEq for TableInputs {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.paths, &other.paths) && self.devices == other.devices
    }
}

impl Compiled<'_> {
    pub fn inputs(&self) -> TableInputs {
        let devices = self.mounts.visible.iter().map(|mount| mount.device).collect();
        TableInputs { paths: Arc::clone(&self.paths), devices }
    }

    /// Writes the policy into `table`, which must be all zeros. Most of the table is left untouched.
    pub fn fill(&self, table: &mut Table) -> Result<(), Error> {
        let Self { sealed, mounts, paths } = self;
        table.stride = paths.stride;
        table.classes = paths.classes;
        table.states[..paths.states.len()].copy_from_slice(&paths.states);
        table.transitions[..paths.transitions.len()].copy_from_slice(&paths.transitions);
        fill_devices(table, paths, sealed, mounts)?;
        if sealed.observing.is_some() {
            table.records =
                Table::OBSERVES | if paths.declared_starts.is_empty() { Table::EVERY_READ } else { Device::DECLARED };
        }
        if sealed.recording.is_some() {
            table.records |= Table::EVERY_READ;
        }
        let sealed = if sealed.observing.is_some() { &sealed.in_force() } else { *sealed };
        if paths.layers_concern_reads {
            table.records |= Device::DECLARED;
        }
        for (is_set, flag) in [
            (!sealed.http.is_empty() || sealed.granted_names().next().is_some(), Table::RESOLVES),
            (sealed.layers().next().is_some(), Table::HAS_LAYERS),
            (!sealed.switches.is_empty(), Table::HAS_SWITCHES),
            (sealed.switches.iter().any(|switch| !switch.read.rules.is_empty()), Table::THROWS_ON_READ),
        ] {
            table.flags |= if is_set { flag } else { 0 };
        }
        let labels = paths.labels.as_bytes();
        table.transitions[Table::FIRST_LABEL..].as_mut_bytes()[..labels.len()].copy_from_slice(labels);

        let mut free = table.net.iter_mut();
        let full = || Error::TooComplex { what: "address rules", limit: MAX_NET_RULES };
        for (_, _, rule) in sealed.net_rules() {
            *free.next().ok_or_else(full)? = rule;
            table.net_len += 1;
        }
        for rule in sealed.layer_rules()? {
            *free.next_back().ok_or_else(full)? = rule;
            table.flags += 1 << Table::LAYER_RULES_SHIFT;
        }
        Ok(())
    }
}

impl PackedAutomaton {
    pub(crate) fn new(declared: &SealedManifest, mounts: &Mounts) -> Result<Self, Error> {
        let sealed = if declared.observing.is_some() { &declared.in_force() } else { declared };
        let has_guards = sealed.guards_on_changes().next().is_some();
        let guards = has_guards.then(|| sealed.only_guards_on_changes(sealed));
        let mut sealed = sealed.without_guards_on_changes();
        if !sealed.survey.stand_ins.is_empty() {
            let rule = Rule::built_in(Path::new(STAND_INS), "they hold no secret");
            sealed.lists.push(List::new(Kind::Read, Author::BuiltIn, vec![rule]));
        }
        let build =
            |sealed: &SealedManifest| project(Nfa::new(sealed, &[])?, mounts).map(|unminimized| minimize(&unminimized));
        let mut automaton = build(&sealed)?;
        let guard_starts = match guards {
            Some(guards) => automaton.append(&build(&guards)?)?,
            None => Vec::new(),
        };
        let first_layer_state = automaton.rights.len();
        let layers = sealed.layers().next().map(|_| LayerAutomaton::new(&sealed, mounts)).transpose()?;
        let layer_starts = layers.as_ref().map(|layers| automaton.append(&layers.automaton)).transpose()?;
        let room = if layers.is_some() { Table::FIRST_LABEL } else { MAX_TRANSITIONS };
        let limit = |automaton: &Automaton| MAX_STATES.min(room / automaton.stride);
        if automaton.rights.len() > limit(&automaton) {
            return Err(Error::TooComplex { what: "states", limit: limit(&automaton) });
        }

        let plain_reads = sealed.reads_without_layers()?;
        let layers_concern_reads = plain_reads.is_some();
        let unreported = plain_reads.or_else(|| declared.observing.map(|_| declared.without_guards_on_changes()));
        let mut declared_starts = Vec::new();
        if let Some(unreported) = unreported {
            let mut all = automaton.clone();
            let starts = all.append(&build(&unreported)?)?;
            if all.rights.len() <= limit(&all) {
                automaton = all;
                declared_starts = starts;
            }
        }

        let layer_starts = layer_starts.unwrap_or_default();
        let mut packed = Self { guard_starts, declared_starts, layer_starts, layers_concern_reads, ..pack(&automaton) };
        if let Some(LayerAutomaton { beneath, labels, .. }) = layers {
            for (state, label) in packed.states[first_layer_state..].iter_mut().zip(beneath) {
                state.least_beneath = label;
            }
            packed.labels = labels;
        }
        Ok(packed)
    }
}

#[expect(clippy::cast_possible_truncation, reason = "`Paths::new` has checked the number of states")]
fn state_to_u16(state: StateId) -> u16 {
    state as u16
}

#[expect(clippy::cast_possible_truncation, reason = "there are at most 256 classes")]
fn pack(automaton: &Automaton) -> PackedAutomaton {
    let slash = usize::from(automaton.classes[usize::from(b'/')]);
    // For each state, the states that a byte other than `/` can lead to.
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
    let is_decided: Vec<bool> = within_name.iter().enumerate().map(|(state, targets)| *targets == [state]).collect();
    let flagged = |&next: &StateId| state_to_u16(next) | if is_decided[next as usize] { NAME_DECIDED } else { 0 };

    // For each state, the rights that its paths share with all longer paths. Iterate to a fixed point, removing rights.
    let mut onward = automaton.rights.clone();
    let common =
        |onward: &[Rights], state: usize| within_name[state].iter().fold(Rights::ALL, |all, &n| all & onward[n]);
    let beneath = |onward: &[Rights], state: usize| common(onward, automaton.row(state)[slash] as usize);
    let mut changed = true;
    while changed {
        changed = false;
        for state in (0..onward.len()).rev() {
            let rights = onward[state] & common(&onward, state) & beneath(&onward, state);
            changed |= rights != onward[state];
            onward[state] = rights;
        }
    }
    let describe = |(state, &rights)| {
        let begun = automaton.row(state)[slash] as usize;
        let after = |byte: u8| flagged(&automaton.row(begun)[usize::from(automaton.classes[usize::from(byte)])]);
        // If the slash alone decides the name, use no shortcut. The kernel's walk must see that state, since it may
        // stop there.
        let (usual, usual_letters) = if is_decided[begun] { (0, 0) } else { most_common_transition(after) };
        State { rights, least_beneath: beneath(&onward, state), usual, usual_letters }
    };
    PackedAutomaton {
        stride: automaton.stride as u32,
        classes: automaton.classes,
        states: automaton.rights.iter().enumerate().map(describe).collect(),
        transitions: automaton.next.iter().map(flagged).collect(),
        starts: automaton.starts.clone(),
        guard_starts: Vec::new(),
        declared_starts: Vec::new(),
        layer_starts: Vec::new(),
        labels: Vec::new(),
        layers_concern_reads: false,
    }
}

/// Returns the [`NAME_DECIDED`] transition that the most first letters take, and the bit set of those letters.
fn most_common_transition(after: impl Fn(u8) -> u16) -> (u16, u32) {
    let mut letters_by_state: BTreeMap<u16, u32> = BTreeMap::new();
    for upper in b'@'..=b'_' {
        let next = after(upper);
        if next & NAME_DECIDED != 0 && next == after(upper | 0x20) {
            *letters_by_state.entry(next).or_default() |= 1 << (upper & 0x1f);
        }
    }
    letters_by_state.into_iter().max_by_key(|(_, letters)| letters.count_ones()).unwrap_or_default()
}

fn fill_devices(
    table: &mut Table,
    paths: &PackedAutomaton,
    sealed: &SealedManifest,
    mounts: &Mounts,
) -> Result<(), Error> {
    let mut flags: HashMap<u32, u16> = HashMap::new();
    for mount in &mounts.visible {
        let at_private = sealed.private.iter().any(|dir| dir.as_os_str().as_bytes() == mount.point);
        let private = if at_private && mount.is_tmpfs && mount.root.is_empty() { Device::PRIVATE } else { 0 };
        *flags.entry(mount.device).or_default() |= private | if mount.folds_names { Device::FOLDS_NAMES } else { 0 };
    }
    for &(number, start) in &paths.guard_starts {
        if let Some(mount) = mounts.visible.get(number as usize) {
            *flags.entry(mount.device).or_default() |= state_to_u16(start) << Device::GUARD_SHIFT;
        }
    }
    let device = |number: u32| mounts.visible.get(number as usize).map(|mount| mount.device);
    // `ABSTRACT_SOCKETS` is not a mount's index, and is used as the device id unchanged.
    let own = paths.starts.iter().map(|&(number, start)| (device(number).unwrap_or(number), 0, start));
    let declared =
        paths.declared_starts.iter().filter_map(|&(number, start)| Some((device(number)?, Device::DECLARED, start)));
    let layers =
        paths.layer_starts.iter().map(|&(number, start)| (device(number).unwrap_or(number), Device::LAYERS, start));
    for (device, mark, start) in own.chain(layers).chain(declared) {
        let id = device ^ mark;
        let slot = (0..DEVICE_PROBES).map(|probe| Device::slot(id, probe)).find(|&slot| table.devices[slot].id == 0);
        let full = || Error::Invalid(format!("a run's table has no room for {} mounted file systems", flags.len()));
        table.devices[slot.ok_or_else(full)?] =
            Device { id, start: state_to_u16(start), flags: flags.get(&device).copied().unwrap_or(0) };
    }
    Ok(())
}
