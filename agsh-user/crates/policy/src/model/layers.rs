//! Turns what each rule of `[[programs]]` and `[[after]]` takes away into deny lists.
//!
//! The lists of one such rule are a layer. [`agsh_common::layers`] says how layers are numbered.

use std::collections::BTreeSet;
use std::path::Path;

use agsh_common::layers::{FIRST_SWITCH, MAX_SWITCHES};
use agsh_common::net::flag::{CONNECT, LISTEN, TCP, UDP};
use agsh_patterns::address::{self, Block};
use agsh_patterns::names::HostName;
use agsh_patterns::pattern::{Pattern, Subject};
use agsh_patterns::ports::Ports;

use crate::error::Error;
use crate::model::effect::EVERY_HOST_FILE;
use crate::model::loss::{Loss, NET, SECRETS, WRITE};
use crate::model::programs::ProgramRule;
use crate::model::rules::{Author, Kind, List, Rule};
use crate::model::sealed::SealedManifest;

#[derive(Clone, Copy)]
pub(crate) struct Layer<'a> {
    pub number: usize,
    pub author: Author,
    pub origin: &'a str,
    pub loss: &'a Loss,
}

impl Layer<'_> {
    pub(crate) fn bit(self) -> u16 {
        1 << self.number
    }

    /// Returns the layer's bit among the switches, or zero for a program's.
    pub(crate) fn switch_bit(self) -> u8 {
        self.bit().to_le_bytes()[FIRST_SWITCH / 8]
    }
}

/// What the kernel must know about some ports of a name's addresses, since it never sees the name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NameNote {
    pub protocol: u32,
    pub ports: (u16, u16),
    /// The switches that a connection throws.
    pub throws: u8,
    /// The layers that deny a connection.
    pub lost_by: u16,
}

fn too_many_ranges() -> Error {
    Error::TooComplex { what: "address ranges", limit: address::MAX_PIECES }
}

impl SealedManifest {
    pub(crate) fn layers(&self) -> impl Iterator<Item = Layer<'_>> {
        let programs = ProgramRule::layers(&self.programs).map(|(number, rule)| Layer {
            number,
            author: Author::Program,
            origin: &rule.origin,
            loss: &rule.loss,
        });
        let switches = self.switches.iter().take(MAX_SWITCHES).zip(FIRST_SWITCH..).map(|(switch, number)| Layer {
            number,
            author: Author::Switch,
            origin: &switch.origin,
            loss: &switch.loss,
        });
        programs.chain(switches)
    }

    /// Returns all the denies of `layer`, without what a person has given back.
    pub(crate) fn lists_of(&self, layer: Layer) -> Result<Vec<List>, Error> {
        let mut lists = self.all_lists_of(layer)?;
        for restored in self.restored.iter().filter(|restored| restored.switches & layer.switch_bit() != 0) {
            for grant in &restored.lists {
                give_back(&mut lists, grant)?;
            }
        }
        Ok(lists)
    }

    fn all_lists_of(&self, Layer { author, origin, loss, .. }: Layer) -> Result<Vec<List>, Error> {
        let rule =
            |text: &str, patterns| Rule { origin: origin.into(), text: text.into(), patterns, ..Rule::default() };
        let list = |kind, rule| List { kind, author, rules: vec![rule], carve_outs: loss.exceptions.clone() };
        let parse = |text: &str| Pattern::try_from(text.to_owned()).map_err(Error::Invalid);
        let mut lists = loss.lists.clone();

        // The run's verbs and children have the run's rights. A switch holds for those too, and a program's rule
        // cannot, so such a program must not reach them.
        let own_sockets = self.lists.iter().filter(|list| (list.kind, list.author) == (Kind::Unix, Author::BuiltIn));
        let own_sockets = rule("agsh's verbs and children", own_sockets.flat_map(List::patterns).cloned().collect());
        if loss.net || loss.secrets {
            // Behind a Unix socket can be a key agent or a daemon with a network of its own.
            let word = if loss.net { NET } else { SECRETS };
            let mut sockets = list(Kind::NetDeny, rule(word, vec![Pattern::literal(Path::new("/")), parse("@*")?]));
            sockets.carve_outs.iter_mut().for_each(|rule| rule.names.clear());
            sockets.carve_outs.push(own_sockets.clone());
            lists.push(sockets);
        }
        if author == Author::Program {
            lists.push(List::new(Kind::NetDeny, author, vec![own_sockets]));
        }
        if loss.net {
            let mut blocks = [Block::everything(CONNECT), Block::everything(LISTEN)].concat();
            for scheme in ["tcp", "udp"] {
                let loopback = Block::parse(&format!("{scheme}://localhost:*"), LISTEN).map_err(Error::Invalid)?;
                blocks = address::subtract(blocks, &loopback).ok_or_else(too_many_ranges)?;
            }
            let holes = loss.exceptions.iter().flat_map(|rule| &rule.blocks);
            let blocks = address::subtract(blocks, holes).ok_or_else(too_many_ranges)?;
            let names = address::parse_names("**:*", CONNECT | LISTEN).map_err(Error::Invalid)?.into_iter().collect();
            lists.push(list(Kind::Proxied, Rule { blocks, names, ..rule(NET, Vec::new()) }));
        }
        if loss.write {
            lists.push(list(Kind::DenyWrite, rule(WRITE, vec![parse(EVERY_HOST_FILE)?])));
        }
        if loss.secrets {
            let patterns = self.opened_secrets();
            lists.extend((!patterns.is_empty()).then(|| list(Kind::Deny, rule(SECRETS, patterns))));
        }
        Ok(lists)
    }

    /// Returns the paths from which `unguard` or an approval has lifted the guards.
    fn opened_secrets(&self) -> Vec<Pattern> {
        let guards = || self.lists.iter().filter(|list| list.kind == Kind::Deny && list.author.is_guard());
        let workspace = Subject::path(&self.workspace);
        let (wide, narrow): (Vec<_>, Vec<_>) =
            self.unguarded().partition(|pattern| pattern.compare(&workspace).covered);
        let approved = guards().flat_map(|list| &list.carve_outs).filter(|rule| rule.origin.starts_with("grant "));
        // Denying all of a directory that holds the workspace would leave nothing to work on.
        let guarded = guards().flat_map(List::patterns).filter(|_| !wide.is_empty());
        narrow.into_iter().chain(approved.flat_map(|rule| &rule.patterns)).chain(guarded).cloned().collect()
    }

    /// Returns the ports of `name` that the layers and switches treat otherwise than those of an address without a
    /// name. If anything is given back it returns all ports, since these notes must then outweigh those without it.
    pub fn notes_on(&self, name: &HostName) -> Result<Vec<NameNote>, Error> {
        let ports_in = |lists: &[List]| lists.iter().map(|list| list.ports_of(name)).collect::<Ports>();
        let mut denying = Vec::new();
        for layer in self.layers() {
            denying.push((layer.bit(), ports_in(&self.lists_of(layer)?)));
        }
        let throwing: Vec<_> = self.switches.iter().map(|switch| ports_in(&switch.destinations())).collect();
        let usual = self.layers().filter(|layer| layer.loss.net).fold(0, |bits, layer| bits | layer.bit());

        let ranges = denying.iter().map(|(_, ports)| ports).chain(&throwing).flat_map(Ports::iter);
        let edges = ranges.flat_map(|(_, first, last)| [first, last.saturating_add(1)]);
        let edges: Vec<u16> = edges.chain([0]).collect::<BTreeSet<_>>().into_iter().collect();
        let mut notes: Vec<NameNote> = Vec::new();
        for protocol in [TCP, UDP] {
            for (index, &first) in edges.iter().enumerate() {
                let last = edges.get(index + 1).map_or(u16::MAX, |next| next - 1);
                let has = |ports: &Ports| ports.contains(protocol, first);
                let lost_by = denying.iter().filter(|(_, ports)| has(ports)).fold(0, |bits, (bit, _)| bits | bit);
                let throws = throwing.iter().rev().fold(0, |bits, ports| bits << 1 | u8::from(has(ports)));
                match notes.last_mut() {
                    Some(note) if (note.protocol, note.throws, note.lost_by) == (protocol, throws, lost_by) => {
                        note.ports.1 = last;
                    }
                    _ => notes.push(NameNote { protocol, ports: (first, last), throws, lost_by }),
                }
            }
        }
        notes.retain(|note| note.throws != 0 || note.lost_by != usual || !self.restored.is_empty());
        Ok(notes)
    }
}

/// Carves what `grant` names out of those `lists` that take its right.
fn give_back(lists: &mut Vec<List>, grant: &List) -> Result<(), Error> {
    // `fs.deny` takes every right, and only the one that is asked for comes back.
    let mut others = Vec::new();
    for list in lists.iter().filter(|list| list.kind == Kind::Deny) {
        others.extend([Kind::DenyWrite, Kind::ExecDeny, Kind::NetDeny].map(|kind| List { kind, ..list.clone() }));
    }
    others.retain(|other| !lists.contains(other));
    lists.extend(others);
    for list in lists.iter_mut().filter(|list| takes(list.kind, grant.kind)) {
        for rule in &mut list.rules {
            rule.blocks = address::subtract(rule.blocks.clone(), grant.blocks()).ok_or_else(too_many_ranges)?;
        }
        list.carve_outs.extend(grant.rules.iter().map(|rule| Rule { blocks: Vec::new(), ..rule.clone() }));
    }
    Ok(())
}

/// Whether a deny of the first kind can take a right that a grant of the second gives.
pub(crate) fn takes(deny: Kind, grant: Kind) -> bool {
    match grant {
        Kind::Connect | Kind::Listen => matches!(deny, Kind::NetDeny | Kind::Proxied),
        Kind::Write => matches!(deny, Kind::Deny | Kind::DenyWrite),
        Kind::Exec | Kind::Libraries => matches!(deny, Kind::Deny | Kind::ExecDeny),
        Kind::Unix => matches!(deny, Kind::Deny | Kind::NetDeny),
        _ => deny == Kind::Deny,
    }
}
