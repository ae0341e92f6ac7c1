//! Follows which rules of `[[programs]]` and which switches of `[[after]]` would hold at each event of a past run.

use std::collections::BTreeMap;
use std::path::Path;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Event, KernelAllowed, SwitchThrown};
use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_manifest::{AccessQuery, query};
use agsh_policy::{Decision, Evaluator, SealedManifest};

use crate::attempts::Attempt;
use crate::history::RunHistory;

/// The layers of `[[programs]]` that hold for a process, and the switches that are thrown.
pub(crate) type Layers = (u8, u8);

pub(crate) struct Timeline<'a> {
    manifest: &'a Evaluator,
    history: &'a RunHistory,
    /// The events that are still to come.
    events: &'a [Event],
    by_process: BTreeMap<u32, u8>,
    thrown: u8,
    narrowed: BTreeMap<Layers, Evaluator>,
}

impl<'a> Timeline<'a> {
    pub(crate) fn new(manifest: &'a Evaluator, history: &'a RunHistory) -> Self {
        Self {
            manifest,
            history,
            events: &history.events,
            by_process: BTreeMap::new(),
            thrown: 0,
            narrowed: BTreeMap::new(),
        }
    }

    /// Returns the layers that hold for the next attempt, and throws the switches that it would.
    pub(crate) fn advance(&mut self, attempt: &Attempt) -> Layers {
        while let Some((event, rest)) = self.events.split_first().filter(|(event, _)| event.seq <= attempt.seq) {
            self.events = rest;
            match &event.kind {
                Some(Kind::KernelAllowed(allowed)) => self.note_exec(allowed),
                Some(Kind::SwitchThrown(thrown)) if thrown.by_run_id != self.history.run_id => {
                    self.note_relative(thrown);
                }
                _ => {}
            }
        }
        let layers = (self.by_process.get(&attempt.pid).copied().unwrap_or(0), self.thrown);
        let sealed = self.manifest.sealed();
        let throws = query::throws(sealed, &attempt.query) & !self.thrown;
        if throws != 0 && self.decide(layers, &attempt.query, sealed).is_some_and(|decision| decision.allowed) {
            self.thrown |= throws;
        }
        layers
    }

    pub(crate) fn decide(
        &mut self,
        layers: Layers,
        query: &AccessQuery,
        original: &SealedManifest,
    ) -> Option<Decision> {
        if layers != (0, 0) && !self.narrowed.contains_key(&layers) {
            self.narrowed.insert(layers, query::narrowed(self.manifest, layers.0, layers.1).ok()?);
        }
        query::decide(self.narrowed.get(&layers).unwrap_or(self.manifest), query, original).ok()
    }

    /// The log has no forks, so a process is known from its first exec on.
    fn note_exec(&mut self, KernelAllowed { process, target, exec, .. }: &KernelAllowed) {
        let Some((process, exec)) = process.as_ref().zip(exec.as_ref()) else { return };
        let lineage = exec.ancestry.iter().map(|ancestor| ancestor.pid).chain([process.pid]);
        let inherited = lineage.filter_map(|pid| self.by_process.get(&pid)).fold(0, |all, layers| all | layers);
        let own = query::rule_on(self.manifest.sealed(), target, &exec.command, &[], Path::new(&self.moved(&exec.cwd)))
            .layers;
        self.by_process.insert(process.pid, inherited | own);
    }

    /// Throws what a child, an engine or a server of the run would.
    fn note_relative(&mut self, SwitchThrown { operation, target, .. }: &SwitchThrown) {
        let query = match (operation.as_str(), target.split_once(' ')) {
            ("read", _) => AccessQuery::Path(text::to_path(&self.moved(target)), Rights::READ),
            ("http", Some((method, url))) => AccessQuery::Request(method.into(), url.into()),
            ("call", _) => AccessQuery::Verb(target.clone()),
            _ => AccessQuery::Connect(target.clone()),
        };
        self.thrown |= query::throws(self.manifest.sealed(), &query);
    }

    fn moved(&self, path: &str) -> String {
        text::replace_path(path, &self.history.started.workspace, &text::from_os(&self.manifest.sealed().workspace))
    }
}
