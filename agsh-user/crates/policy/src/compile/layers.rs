//! Compiles a manifest's layers and the paths that throw its switches into one automaton, and into address rules.
//!
//! The automaton is the product of one for each layer and one for each switch. So a hook walks a path once more,
//! however many of them hold.

use std::collections::BTreeMap;

use agsh_common::layers::{Label, MAX_LABELS};
use agsh_common::net::NetRule;
use agsh_common::net::flag::{DENY, LAYERS_SHIFT, WHOLE_NETWORK};
use agsh_common::rights::Rights;

use crate::compile::automaton::dense::Automaton;
use crate::compile::automaton::minimize::minimize;
use crate::compile::automaton::nfa::Nfa;
use crate::compile::automaton::project::project;
use crate::compile::automaton::state_id::{StateId, next_id};
use crate::compile::mounts::Mounts;
use crate::error::Error;
use crate::model::effect::Effect;
use crate::model::rules::{Author, Kind, List};
use crate::model::sealed::SealedManifest;

/// An automaton whose states have the index of a label in place of rights.
pub(crate) struct LayerAutomaton {
    pub automaton: Automaton,
    /// For each state, the index of the label that combines those of all paths beneath it.
    pub beneath: Vec<Rights>,
    pub labels: Vec<Label>,
}

/// One automaton of the product.
struct Factor {
    automaton: Automaton,
    /// The bit of the layer whose losses it has, or else that of the switch whose paths it has.
    layer: u16,
    switch: u16,
}

fn union(mut label: Label, other: &Label) -> Label {
    label.taken_by.iter_mut().zip(other.taken_by).for_each(|(layers, more)| *layers |= more);
    Label { throws: label.throws | other.throws, ..label }
}

impl LayerAutomaton {
    pub(crate) fn new(sealed: &SealedManifest, mounts: &Mounts) -> Result<Self, Error> {
        let build = |lists: &[List]| project(Nfa::of_concerned_rights(sealed, lists)?, mounts).map(|it| minimize(&it));
        let mut factors = Vec::new();
        for layer in sealed.layers() {
            factors.push(Factor { automaton: build(&sealed.lists_of(layer)?)?, layer: layer.bit(), switch: 0 });
        }
        for (index, switch) in sealed.switches.iter().enumerate().filter(|(_, it)| !it.read.rules.is_empty()) {
            factors.push(Factor {
                automaton: build(std::slice::from_ref(&switch.read))?,
                layer: 0,
                switch: 1 << index,
            });
        }
        let (mut automaton, own) = product(&factors)?;

        let mut onward = own.clone();
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for state in (0..onward.len()).rev() {
                let label =
                    automaton.row(state).iter().fold(onward[state], |all, &next| union(all, &onward[next as usize]));
                has_changed |= std::mem::replace(&mut onward[state], label) != label;
            }
        }
        let slash = usize::from(automaton.classes[usize::from(b'/')]);
        let beneath: Vec<_> = (0..own.len()).map(|state| onward[automaton.row(state)[slash] as usize]).collect();
        automaton.starts.retain(|&(_, start)| onward[start as usize] != Label::default());

        let mut labels: Vec<_> = own.iter().chain(&beneath).copied().collect();
        labels.sort_unstable();
        labels.dedup();
        let index = |label: &Label| {
            let index = labels.binary_search(label).ok().and_then(|index| u8::try_from(index).ok());
            index
                .map(Rights)
                .ok_or(Error::TooComplex { what: "overlaps of [[programs]] and [[after]]", limit: MAX_LABELS })
        };
        automaton.rights = own.iter().map(index).collect::<Result<_, _>>()?;
        Ok(Self { automaton, beneath: beneath.iter().map(index).collect::<Result<_, _>>()?, labels })
    }
}

/// Returns the product without rights, and each state's label. A product of minimal automata is minimal.
fn product(factors: &[Factor]) -> Result<(Automaton, Vec<Label>), Error> {
    let mut classes = [0; 256];
    let mut members: Vec<usize> = Vec::new();
    for (byte, own_class) in classes.iter_mut().enumerate() {
        let is_alike =
            |&other: &usize| factors.iter().all(|it| it.automaton.classes[other] == it.automaton.classes[byte]);
        let class = members.iter().position(is_alike).unwrap_or(members.len());
        members.resize(members.len().max(class + 1), byte);
        *own_class = u8::try_from(class).unwrap_or(u8::MAX);
    }

    let mut states: Vec<Vec<StateId>> = Vec::new();
    let mut ids = BTreeMap::new();
    let mut intern = |states: &mut Vec<Vec<StateId>>, parts: Vec<StateId>| -> Result<StateId, Error> {
        if let Some(&id) = ids.get(&parts) {
            return Ok(id);
        }
        let id = next_id(states.len())?;
        states.push(parts.clone());
        ids.insert(parts, id);
        Ok(id)
    };
    // All were projected onto the same mounts, so they list the same devices in the same order.
    let mut starts = Vec::new();
    for (index, &(device, _)) in factors.iter().take(1).flat_map(|it| &it.automaton.starts).enumerate() {
        starts.push((device, intern(&mut states, factors.iter().map(|it| it.automaton.starts[index].1).collect())?));
    }
    let mut next = Vec::new();
    let mut labels = Vec::new();
    while let Some(parts) = states.get(labels.len()).cloned() {
        let mut label = Label::default();
        for (Factor { automaton, layer, switch }, &state) in factors.iter().zip(&parts) {
            let rights = automaton.rights[state as usize];
            for (bit, layers) in label.taken_by.iter_mut().enumerate() {
                *layers |= layer * u16::from(rights.0 >> bit & 1);
            }
            label.throws |= switch * u16::from(rights != Rights::NONE);
        }
        labels.push(label);
        for &byte in &members {
            let step = |(Factor { automaton, .. }, &state): (&Factor, &StateId)| {
                automaton.row(state as usize)[usize::from(automaton.classes[byte])]
            };
            next.push(intern(&mut states, factors.iter().zip(&parts).map(step).collect())?);
        }
    }
    Ok((Automaton { classes, stride: members.len(), next, rights: Vec::new(), starts }, labels))
}

impl SealedManifest {
    /// If any layer takes a read, or a read throws a switch, returns a manifest that grants only the other reads.
    pub(crate) fn reads_without_layers(&self) -> Result<Option<Self>, Error> {
        let mut concerned: Vec<_> =
            self.switches.iter().map(|switch| List { kind: Kind::Deny, ..switch.read.clone() }).collect();
        for layer in self.layers() {
            concerned.extend(self.lists_of(layer)?);
        }
        concerned.retain(|list| list.kind == Kind::Deny && !list.rules.is_empty());
        if concerned.is_empty() {
            return Ok(None);
        }
        let as_read = |list: &List| match list.kind {
            Kind::Deny | Kind::Unguard | Kind::Listing => Some(list.clone()),
            // A symlink's target has an entry for each program, and those are seldom read.
            _ if list.author == Author::Link => None,
            kind => Effect::of(kind).granted.contains(Rights::READ).then(|| List { kind: Kind::Read, ..list.clone() }),
        };
        let lists: Vec<_> = self.lists.iter().filter_map(as_read).chain(concerned).collect();
        Ok(Some(Self { lists: lists.into(), ..self.clone() }))
    }

    /// Returns the address rules of the layers, and those that throw a switch.
    pub(crate) fn layer_rules(&self) -> Result<Vec<NetRule>, Error> {
        let mut rules: Vec<NetRule> = Vec::new();
        let mut add = |list: &List, kind: u32, layer: u16| {
            for mut rule in list.blocks().map(|block| block.to_rule(false)) {
                rule.flags |= kind;
                let is_same = |known: &&mut NetRule| {
                    NetRule { flags: known.flags & ((1 << LAYERS_SHIFT) - 1), ..**known } == rule
                };
                let layer = u32::from(layer) << LAYERS_SHIFT;
                match rules.iter_mut().find(is_same) {
                    Some(known) => known.flags |= layer,
                    None => rules.push(NetRule { flags: rule.flags | layer, ..rule }),
                }
            }
        };
        for layer in self.layers() {
            for list in self.lists_of(layer)? {
                add(&list, if list.is_whole_network() { WHOLE_NETWORK } else { DENY }, layer.bit());
            }
        }
        for (layer, switch) in self.layers().filter(|layer| layer.author == Author::Switch).zip(&self.switches) {
            switch.destinations().iter().for_each(|list| add(list, 0, layer.bit()));
        }
        Ok(rules)
    }
}
