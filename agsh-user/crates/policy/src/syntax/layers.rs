//! Expands the tables of `[[programs]]` and `[[after]]` in a run's files.

use std::collections::BTreeMap;

use agsh_patterns::pattern::PathVariables;

use crate::error::Error;
use crate::model::loss::{KEEP_REGISTRIES, Loss, NET, SECRETS, WRITE};
use crate::model::programs::{Gate, ProgramRule};
use crate::model::rules::{Author, Kind, List};
use crate::model::switches::Switch;
use crate::syntax::document::Body;
use crate::syntax::expand::expand;
use crate::syntax::source::Source;
use crate::syntax::specs::LayerSpec;
use crate::syntax::values::Entry;

/// Returns the rules for programs and the switches of `files`. Symlinks in their paths are not resolved.
pub fn resolve_layers(
    files: &[(Source, Body)],
    places: &PathVariables,
) -> Result<(Vec<ProgramRule>, Vec<Switch>), Error> {
    let mut programs = Vec::new();
    let specs =
        files.iter().flat_map(|(source, body)| body.programs.iter().map(move |spec| (source, &spec.layer, spec)));
    for (source, layer, spec) in latest(specs.collect(), |spec| spec.gate != Gate::Open) {
        let not_in = list(source, Kind::Listing, &spec.not_in, Author::Program, places)?;
        programs.push(ProgramRule {
            origin: layer.origin.clone(),
            commands: spec.commands.clone(),
            variables: spec.variables.clone(),
            not_in: not_in.patterns().cloned().collect(),
            gate: spec.gate,
            reason: layer.reason.clone(),
            loss: loss(source, layer, Author::Program, places)?,
        });
    }
    let mut switches = Vec::new();
    let specs =
        files.iter().flat_map(|(source, body)| body.switches.iter().map(move |spec| (source, &spec.layer, spec)));
    for (source, layer, spec) in latest(specs.collect(), |_| false) {
        let mut switch = Switch {
            origin: layer.origin.clone(),
            read: list(source, Kind::Read, &spec.read, Author::Switch, places)?,
            connect: list(source, Kind::Connect, &spec.connect, Author::Switch, places)?,
            http: spec.http.clone(),
            verbs: spec.verbs.clone(),
            reason: layer.reason.clone(),
            loss: loss(source, layer, Author::Switch, places)?,
        };
        // The connection that throws a switch stays open. A read or a call must still cut it, and so needs its own.
        let has_destinations = !spec.connect.is_empty() || !spec.http.is_empty();
        if has_destinations && (!spec.read.is_empty() || !spec.verbs.is_empty()) {
            let connect = List::new(Kind::Connect, Author::Switch, Vec::new());
            switches.push(Switch { connect, http: Vec::new(), ..switch.clone() });
            switch.read = List::new(Kind::Read, Author::Switch, Vec::new());
            switch.verbs.clear();
        }
        switches.push(switch);
    }
    Ok((programs, switches))
}

/// Drops each table that a later one of the same name replaces, and those that are there only to do so.
fn latest<'a, T>(
    all: Vec<(&'a Source, &'a LayerSpec, &'a T)>,
    has_a_gate: fn(&T) -> bool,
) -> Vec<(&'a Source, &'a LayerSpec, &'a T)> {
    let mut kept: Vec<(&Source, &LayerSpec, &T)> = Vec::new();
    for (source, layer, spec) in all {
        kept.retain(|(_, earlier, _)| layer.name.is_none() || earlier.name != layer.name);
        if layer.drops_something() || has_a_gate(spec) {
            kept.push((source, layer, spec));
        }
    }
    kept
}

fn lists(
    source: &Source,
    lists: BTreeMap<Kind, Vec<Entry>>,
    author: Author,
    places: &PathVariables,
) -> Result<Vec<List>, Error> {
    List::all_in(source, &Body { lists, ..Body::default() }, author, places)
}

fn list(source: &Source, kind: Kind, entries: &[Entry], author: Author, places: &PathVariables) -> Result<List, Error> {
    let expanded = lists(source, [(kind, entries.to_vec())].into(), author, places)?.pop();
    Ok(expanded.unwrap_or_else(|| List::new(kind, author, Vec::new())))
}

fn loss(source: &Source, spec: &LayerSpec, author: Author, places: &PathVariables) -> Result<Loss, Error> {
    let mut loss = Loss { verbs: spec.verbs.clone(), ..Loss::default() };
    for entry in &spec.words {
        match entry.text.as_str() {
            NET => loss.net = true,
            SECRETS => loss.secrets = true,
            WRITE => loss.write = true,
            KEEP_REGISTRIES => loss.keeps_registries = true,
            // An exception is written like an entry of `net.deny`, which takes both addresses and paths.
            text => {
                let kind = if text.contains(':') || text.starts_with("!@") { Kind::NetDeny } else { Kind::Deny };
                let invalid = |problem: String| source.error(entry.span.clone(), &format!("in `drop`: {problem}"));
                if kind == Kind::Deny && !text[1..].starts_with(['/', '~', '$', '.']) {
                    return Err(invalid("this could be a host or a path; write !HOST:PORT, or !./PATH".into()));
                }
                loss.exceptions.push(expand(kind, source, entry, places).map_err(invalid)?);
            }
        }
    }
    for written in &spec.lists {
        loss.lists.extend(lists(source, written.clone(), author, places)?);
    }
    loss.lists.retain(|list| !list.rules.is_empty());
    Ok(loss)
}
