//! Sums up a history: for each path, what it was before the run and what the run left there.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use agsh_base::text;
use agsh_jobs::changes::ChangedPath;

use crate::history::History;
use crate::scope::{GitPart, Scope};
use crate::state::State;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Made,
    Changed,
    Moved,
    Removed,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Made => "made",
            Self::Changed => "changed",
            Self::Moved => "moved",
            Self::Removed => "removed",
        }
    }
}

/// The net effect on one path.
#[derive(Clone)]
pub struct NetChange<'a> {
    pub path: &'a Path,
    /// For a move, the path that `before` was at.
    pub from: Option<&'a Path>,
    pub before: &'a State,
    pub after: &'a State,
    /// Indexes into [`History::calls`].
    pub calls: BTreeSet<usize>,
}

impl NetChange<'_> {
    pub fn kind(&self) -> Kind {
        match (self.from, self.before, self.after) {
            (Some(_), ..) => Kind::Moved,
            (_, State::Absent, _) => Kind::Made,
            (_, _, State::Absent) => Kind::Removed,
            _ => Kind::Changed,
        }
    }

    pub fn is_directory(&self) -> bool {
        let shown = if self.after.is_absent() { self.before } else { self.after };
        matches!(shown, State::Directory { .. } | State::Rebuildable)
    }

    /// Describes the change with absolute paths.
    pub fn describe(&self, history: &History) -> ChangedPath {
        ChangedPath {
            path: text::from_path(self.path),
            change: self.kind().name().into(),
            from: self.from.map(text::from_path),
            calls: self.calls.iter().map(|&call| history.calls[call].call.id.clone()).collect(),
        }
    }
}

/// Returns the net changes of `run` and its descendants, sorted by path. A move is a removal and a new path.
pub fn net_changes<'a>(history: &'a History, run: &'a str) -> Vec<NetChange<'a>> {
    let mut by_path: BTreeMap<&Path, NetChange<'_>> = BTreeMap::new();
    for (_, change, call) in history.changes_by(run) {
        let first = || NetChange {
            path: &change.path,
            from: None,
            before: &change.before,
            after: &change.after,
            calls: BTreeSet::new(),
        };
        let net = by_path.entry(&change.path).or_insert_with(first);
        net.after = &change.after;
        net.calls.insert(call);
    }
    by_path.into_values().filter(|net| !net.before.is_same(net.after)).collect()
}

/// Returns what a person wants to see of [`net_changes`]: moves are paired, and of git's files only the refs and the
/// index are left.
pub fn listed_changes<'a>(history: &'a History, run: &'a str) -> Vec<NetChange<'a>> {
    let mut changes = net_changes(history, run);
    changes.retain(|net| is_worth_listing(&history.header.scope, net.path, net.is_directory()));
    pair_moves(changes)
}

pub fn is_worth_listing(scope: &Scope, path: &Path, is_directory: bool) -> bool {
    match scope.git_dir_of(path) {
        Some((_, inside)) if inside.as_os_str().is_empty() || inside == Path::new("config") => true,
        Some(_) => !is_directory && scope.git_part(path) == Some(GitPart::RefOrIndex),
        None => true,
    }
}

/// What stays the same when a file moves.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Content(crate::state::Digest),
    Inode(u64),
}

fn identity(state: &State) -> Option<Identity> {
    match state {
        State::File { content, .. } if content.size > 0 => Some(Identity::Content(content.digest)),
        State::NotKept { inode: inode @ 1.., .. } => Some(Identity::Inode(*inode)),
        _ => None,
    }
}

/// Merges a removed file into a new one with the same content, if one call touched both.
fn pair_moves(mut changes: Vec<NetChange<'_>>) -> Vec<NetChange<'_>> {
    let mut removed: HashMap<Identity, Vec<usize>> = HashMap::new();
    for (index, net) in changes.iter().enumerate().rev().filter(|(_, net)| net.kind() == Kind::Removed) {
        if let Some(identity) = identity(net.before) {
            removed.entry(identity).or_default().push(index);
        }
    }
    let mut merged = BTreeSet::new();
    for index in 0..changes.len() {
        let made = Some(&changes[index]).filter(|net| net.kind() == Kind::Made);
        let Some(sources) = made.and_then(|made| removed.get_mut(&identity(made.after)?)) else { continue };
        let Some(source) = sources.pop_if(|source| !changes[*source].calls.is_disjoint(&changes[index].calls)) else {
            continue;
        };
        let source_change = changes[source].clone();
        let net = &mut changes[index];
        net.from = Some(source_change.path);
        net.before = source_change.before;
        net.calls.extend(source_change.calls);
        merged.insert(source);
    }
    changes.into_iter().enumerate().filter(|(index, _)| !merged.contains(index)).map(|(_, net)| net).collect()
}

/// Returns the paths that someone outside the run changed while it lasted.
pub fn changed_by_others(history: &History) -> BTreeSet<&Path> {
    let changes = history.changes.iter().filter(|it| it.by.is_none()).map(|it| &it.change);
    let is_listed = |path: &&Path| is_worth_listing(&history.header.scope, path, false);
    changes
        .filter(|change| !change.before.is_directory() && !change.after.is_directory())
        .map(|change| change.path.as_path())
        .filter(is_listed)
        .collect()
}

/// Counts the changes in words, such as "made 2 files, changed 1 and removed 3". Returns `None` if there are none.
pub fn count_in_words(scope: &Scope, changes: &[NetChange<'_>]) -> Option<String> {
    let (in_git, mut files): (Vec<_>, Vec<_>) = changes.iter().partition(|net| scope.git_dir_of(net.path).is_some());
    let has_files = files.iter().any(|net| !net.is_directory());
    files.retain(|net| !has_files || !net.is_directory());
    let mut parts = Vec::new();
    for kind in [Kind::Made, Kind::Changed, Kind::Moved, Kind::Removed] {
        let count = files.iter().filter(|net| net.kind() == kind).count();
        let noun = match (parts.is_empty(), has_files, count) {
            (_, _, 0) => continue,
            (false, ..) => "",
            (true, true, 1) => " file",
            (true, true, _) => " files",
            (true, false, 1) => " directory",
            (true, false, _) => " directories",
        };
        parts.push(format!("{} {count}{noun}", kind.name()));
    }
    if !in_git.is_empty() {
        parts.push("changed git's refs or index".into());
    }
    let last = parts.pop()?;
    Some(if parts.is_empty() { last } else { format!("{} and {last}", parts.join(", ")) })
}
