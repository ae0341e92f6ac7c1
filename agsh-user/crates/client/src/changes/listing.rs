//! The list of a run's changes, as `agsh changes --json` prints it and the board gets it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use agsh_api::proto;
use agsh_base::{output, text};
use agsh_changes::journal::NotKept;
use agsh_changes::report::{self, NetChange};
use serde::Serialize;

use crate::changes::record::Record;

/// How much of a call's text a row of the table shows, and how many of its calls.
const MAX_TEXT_CHARS: usize = 80;
const MAX_CALLS: usize = 6;
/// How many items a line that lists paths names.
const MAX_NAMED: usize = 10;

/// Paths in the workspace are relative to it.
#[derive(Serialize)]
pub(crate) struct Listing {
    run_id: String,
    workspace: String,
    /// The counts in words, or empty if nothing has changed.
    summary: String,
    live: bool,
    /// Whether changes from outside the run could be told apart while it was at work.
    exact: bool,
    pub files: Vec<File>,
    /// The calls that `files` and `hosts` name, by id.
    calls: BTreeMap<String, Call>,
    hosts: Vec<Host>,
    changed_by_others: Vec<String>,
    /// The directories outside the workspace in which the run changed something.
    elsewhere: Vec<String>,
    not_kept: Vec<String>,
    /// The directories that could not be listed at the end.
    unlisted: Vec<String>,
}

#[derive(Serialize)]
pub(crate) struct File {
    path: String,
    change: &'static str,
    from: Option<String>,
    directory: bool,
    calls: Vec<String>,
}

#[derive(Serialize)]
struct Call {
    verb: String,
    text: String,
    began: String,
}

#[derive(Serialize)]
struct Host {
    host: String,
    calls: Vec<String>,
}

/// Leaves out the directories that only hold other changes.
fn without_parents(mut changes: Vec<NetChange<'_>>) -> Vec<NetChange<'_>> {
    let paths = changes.iter().flat_map(|net| [Some(net.path), net.from]).flatten();
    let parents: BTreeSet<&Path> = paths.flat_map(|path| path.ancestors().skip(1)).collect();
    changes.retain(|net| !net.is_directory() || net.kind() == report::Kind::Changed || !parents.contains(net.path));
    changes
}

impl Listing {
    pub(crate) fn of(Record { history, run, .. }: &Record) -> Self {
        let scope = &history.header.scope;
        let relative = |path: &Path| text::from_path(scope.relative(path));
        let with_reason = |NotKept { path, why }: &NotKept| format!("{} ({why})", relative(path));
        let changes = report::listed_changes(history, run);
        let summary = report::count_in_words(scope, &changes).unwrap_or_default();
        let mut calls = BTreeMap::new();
        let mut name_call = |index: usize| {
            let call = &history.calls[index].call;
            let describe =
                || Call { verb: call.verb.clone(), text: call.text.clone(), began: proto::rfc3339(call.began, 3) };
            calls.entry(call.id.clone()).or_insert_with(describe);
            call.id.clone()
        };
        let mut files = Vec::new();
        for net in without_parents(changes) {
            let calls = net.calls.iter().copied().map(&mut name_call).collect();
            let change = net.kind().name();
            files.push(File {
                path: relative(net.path),
                change,
                from: net.from.map(relative),
                directory: net.is_directory(),
                calls,
            });
        }
        let mut hosts: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        for (host, call) in &history.hosts {
            if call.map_or(*run == history.header.id, |call| history.is_within(call, run)) {
                hosts.entry(host).or_default().extend(call.map(&mut name_call));
            }
        }
        Self {
            run_id: run.clone(),
            workspace: text::from_path(&scope.workspace),
            summary,
            live: !history.is_closed && history.header.undoes.is_none(),
            exact: history.is_exact,
            files,
            calls,
            hosts: hosts.into_iter().map(|(host, calls)| Host { host: host.into(), calls }).collect(),
            changed_by_others: report::changed_by_others(history).into_iter().map(relative).collect(),
            elsewhere: history.elsewhere.iter().cloned().collect(),
            not_kept: history.header.not_kept.iter().map(with_reason).collect(),
            unlisted: history.unlisted.iter().map(with_reason).collect(),
        }
    }

    /// Returns the cells that name `calls`, and that say what the last of them was.
    fn call_cells(&self, calls: &[String]) -> [String; 2] {
        let (earlier, latest) = calls.split_at(calls.len().saturating_sub(MAX_CALLS));
        let ids = format!("{}{}", if earlier.is_empty() { "" } else { "…," }, latest.join(","));
        let Some(Call { verb, text, .. }) = calls.last().and_then(|id| self.calls.get(id)) else {
            return [ids, String::new()];
        };
        let whole = format!("{verb} {text}").split_whitespace().collect::<Vec<_>>().join(" ");
        let cut: String = whole.chars().take(MAX_TEXT_CHARS).collect();
        [ids, if cut.len() < whole.len() { cut + "…" } else { cut }]
    }

    /// `name` says whose changes they are.
    pub(crate) fn to_text(&self, name: &str) -> String {
        let summary = if self.summary.is_empty() { "changed nothing" } else { &self.summary };
        let so_far = if self.live { " so far" } else { "" };
        let mut parts = vec![text::printable(&format!("In {}, {name} {summary}{so_far}.", self.workspace))];
        let file_row = |file: &File| {
            let from = file.from.as_ref().map(|from| format!("{from} -> ")).unwrap_or_default();
            let [ids, what] = self.call_cells(&file.calls);
            [file.change.into(), format!("{from}{}{}", file.path, if file.directory { "/" } else { "" }), ids, what]
        };
        let host_row = |host: &Host| {
            let [ids, what] = self.call_cells(&host.calls);
            ["reached".into(), host.host.clone(), ids, what]
        };
        if !self.files.is_empty() || !self.hosts.is_empty() {
            let rows = self.files.iter().map(file_row).chain(self.hosts.iter().map(host_row));
            parts.push(output::table(["CHANGE", "WHAT", "CALLS", "LAST CALL"], rows));
        }
        let lists = [
            ("Changed by someone else meanwhile", &self.changed_by_others),
            ("Also changed, and not covered by undo", &self.elsewhere),
            ("Not kept at the start", &self.not_kept),
            ("May hold further changes", &self.unlisted),
        ];
        for (heading, items) in lists.into_iter().filter(|(_, items)| !items.is_empty()) {
            let (named, rest) = items.split_at(items.len().min(MAX_NAMED));
            let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            parts.push(text::printable(&format!("{heading}: {}{more}", named.join(", "))));
        }
        parts.join("\n\n")
    }
}
