//! Works out which call made each change in a journal, or that someone outside the run did.
//!
//! The kernel's events decide if the log has them all. Otherwise a change belongs to the call that was running.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use agsh_base::text;
use agsh_jobs::changes::fingerprint;

use crate::evidence::{Connection, Evidence, FileEvent, Member, Source};
use crate::journal::{Call, Change, Checkpoint, Header, Journal, Line, NotKept, OWN_COMMAND};

/// The kernel reports one process's writes to a file about once a second, and so may have left out those this soon
/// after an event.
const REPEAT_NANOS: i64 = 1_100_000_000;

pub struct History {
    pub header: Header,
    pub calls: Vec<CallSpan>,
    /// In the order in which they were recorded.
    pub changes: Vec<Attributed>,
    /// Each host that was reached, with the index of a call that did so.
    pub hosts: Vec<(String, Option<usize>)>,
    /// The directories outside the workspace in which the kernel allowed a change.
    pub elsewhere: BTreeSet<String>,
    /// See [`Line::Unlisted`].
    pub unlisted: Vec<NotKept>,
    pub is_closed: bool,
    /// Whether changes from outside the run are told apart even while a call runs.
    pub is_exact: bool,
    members: Vec<Member>,
}

pub struct CallSpan {
    pub call: Call,
    pub ended: Option<i64>,
    /// How many changes were recorded before it began.
    pub first_change: usize,
}

pub struct Attributed {
    pub change: Change,
    /// An index into [`History::calls`], or `None` for someone outside the run.
    pub by: Option<usize>,
}

/// A call that has begun and not ended.
struct Running {
    index: usize,
    /// Set for a job, and for a command that has outlasted a later one, as a server does.
    is_background: bool,
}

impl History {
    pub fn new(journal: Journal, evidence: Evidence) -> Self {
        let Evidence { runs, mut files, has_all_events, connections } = evidence;
        let is_closed = journal.is_closed();
        let mut history = Self {
            header: journal.header,
            calls: Vec::new(),
            changes: Vec::new(),
            hosts: Vec::new(),
            elsewhere: BTreeSet::new(),
            unlisted: Vec::new(),
            is_closed,
            is_exact: has_all_events,
            members: runs,
        };
        let checkpoints = history.read_lines(journal.lines);
        history.add_children(&checkpoints);
        files.sort_by_key(|event| event.time);
        let by_id = history.calls.iter().enumerate().map(|(index, span)| (span.call.id.clone(), index)).collect();
        let mut events =
            Events { of_paths: HashMap::new(), in_summaries: HashMap::new(), calls: by_id, commands: HashMap::new() };
        for event in &files {
            let path = event.path.as_str();
            let same_file = match event.fingerprint {
                Some(fingerprint) => events.in_summaries.entry(path).or_default().entry(fingerprint).or_default(),
                None => events.of_paths.entry(path).or_default(),
            };
            same_file.push(event);
        }
        for (index, span) in history.calls.iter().enumerate().filter(|(_, span)| span.call.pid != 0) {
            events.commands.entry(span.call.pid).or_default().push(index);
        }
        for (checkpoint, range) in checkpoints {
            for index in range {
                let Attributed { change, by } = &history.changes[index];
                history.changes[index].by = history.author(&events, &checkpoint, change, *by);
            }
        }
        let reached = |it: Connection| (it.host, history.call_of(&events, &it.source, it.time));
        let mut hosts: Vec<_> = connections.into_iter().map(reached).collect();
        hosts.sort();
        hosts.dedup();
        let roots: Vec<_> = history.header.scope.roots().into_iter().map(text::from_os).collect();
        let outside =
            events.of_paths.keys().map(Path::new).filter(|path| !roots.iter().any(|root| path.starts_with(root)));
        let mut elsewhere: Vec<_> = outside.filter_map(Path::parent).collect();
        elsewhere.sort();
        elsewhere.dedup_by(|inner, outer| inner.starts_with(outer));
        Self { hosts, elsewhere: elsewhere.into_iter().map(text::from_os).collect(), ..history }
    }

    /// Adds the calls and the changes, each with the call that was running. Returns each checkpoint, emptied, with the
    /// place of its changes.
    fn read_lines(&mut self, lines: Vec<Line>) -> Vec<(Checkpoint, std::ops::Range<usize>)> {
        let mut checkpoints = Vec::new();
        let mut running: Vec<Running> = Vec::new();
        let mut lines = lines.into_iter().peekable();
        while let Some(line) = lines.next() {
            let position = |id: &str| running.iter().position(|it| self.calls[it.index].call.id == id);
            match line {
                Line::Began(call) => {
                    running.push(Running { index: self.calls.len(), is_background: false });
                    self.calls.push(CallSpan { call, ended: None, first_change: self.changes.len() });
                }
                Line::Detached(id) => {
                    if let Some(position) = position(&id) {
                        running[position].is_background = true;
                    }
                }
                Line::Ended { id, time } => {
                    let Some(position) = position(&id) else { continue };
                    self.calls[running.remove(position).index].ended = Some(time);
                    for earlier in &mut running[..position] {
                        earlier.is_background |= self.calls[earlier.index].call.pid != 0;
                    }
                }
                Line::Checkpoint(mut checkpoint) => {
                    let ending = match lines.peek() {
                        Some(Line::Ended { id, .. }) => id.as_str(),
                        _ => "",
                    };
                    let first = self.changes.len();
                    for change in std::mem::take(&mut checkpoint.changes) {
                        let by = self.likeliest(&running, ending, &change.path);
                        self.changes.push(Attributed { change, by });
                    }
                    checkpoints.push((checkpoint, first..self.changes.len()));
                }
                Line::Unlisted(directories) => self.unlisted = directories,
                Line::Header(_) | Line::Closed => {}
            }
        }
        checkpoints
    }

    /// Chooses among the running calls. `ending` is the one whose end caused the checkpoint, if any.
    fn likeliest(&self, running: &[Running], ending: &str, path: &Path) -> Option<usize> {
        let rank = |it: &&Running| {
            let call = &self.calls[it.index].call;
            let names_path = !call.target.is_empty() && path.starts_with(text::to_path(&call.target));
            let is_server = it.is_background && call.pid != 0;
            (
                names_path,
                call.target.is_empty(),
                call.id == ending,
                !it.is_background && call.id != OWN_COMMAND,
                !is_server,
                it.index,
            )
        };
        running.iter().max_by_key(rank).map(|it| it.index)
    }

    /// Adds a call for the command of each descendant, which the recorder does not see start.
    fn add_children(&mut self, checkpoints: &[(Checkpoint, std::ops::Range<usize>)]) {
        for child in self.members.iter().skip(1).filter(|member| !member.is_engine) {
            let call = Call {
                id: child.id.clone(),
                run: child.id.clone(),
                text: child.command.clone(),
                began: child.started,
                ..Call::default()
            };
            let first_later = checkpoints.iter().find(|(checkpoint, _)| checkpoint.time > child.started);
            let first_change = first_later.map_or(self.changes.len(), |(_, range)| range.start);
            self.calls.push(CallSpan { call, ended: child.ended, first_change });
        }
    }

    /// `running` is the call that was running at the checkpoint.
    fn author(
        &self,
        events: &Events<'_>,
        checkpoint: &Checkpoint,
        change: &Change,
        running: Option<usize>,
    ) -> Option<usize> {
        if let Some(id) = &checkpoint.by {
            return events.calls.get(id).copied();
        }
        let ended = self.members.first().and_then(|run| run.ended);
        if checkpoint.is_late && ended.is_some_and(|ended| change.changed > ended) {
            return None;
        }
        let is_indirect = change.is_indirect || events.was_linked(&change.path, checkpoint.time);
        // Some changes are found only at the run's end, when no call is running.
        let is_overdue = change.is_indirect || checkpoint.is_overdue;
        let running = running.or_else(|| self.calls.len().checked_sub(1).filter(|_| is_overdue));
        if let Some(event) = events.last(&change.path, checkpoint.time) {
            let call = self.call_of(events, &event.source, event.time);
            let was_running = call.is_some_and(|call| self.calls[call].ended.is_none_or(|ended| ended > change.since));
            if event.time > change.since || (was_running && event.time > change.since - REPEAT_NANOS) {
                return call.or(running).or(self.calls.len().checked_sub(1));
            }
        }
        if self.is_exact && !is_indirect { None } else { running }
    }

    fn call_of(&self, events: &Events<'_>, source: &Source, time: i64) -> Option<usize> {
        let member = self.members.iter().find(|member| member.id == source.run);
        let run = member.filter(|member| member.is_engine).map_or(&source.run, |engine| &engine.parent);
        let by_id = |id: &str| events.calls.get(id).copied();
        if source.call_id != 0 {
            return by_id(&call_name(&self.header.id, run, source.call_id));
        }
        if *run != self.header.id {
            return by_id(run);
        }
        let commands = events.commands.get(&source.command_pid).into_iter().flatten();
        // A command's first events can come before its `exec`, as when a shell redirects its output.
        let mut commands = commands.copied().filter(|&call| self.calls[call].ended.is_none_or(|ended| ended >= time));
        commands.next().or_else(|| by_id(OWN_COMMAND))
    }

    /// Whether the call `index` was made by `run` or by one of its descendants.
    pub fn is_within(&self, index: usize, run: &str) -> bool {
        let parent =
            |id: &&str| self.members.iter().find(|member| member.id == **id).map(|member| member.parent.as_str());
        let mut lineage =
            std::iter::successors(Some(self.calls[index].call.run.as_str()), parent).take(self.members.len() + 1);
        run == self.header.id || lineage.any(|id| id == run)
    }

    /// Returns the changes that `run` and its descendants made, each with its index and that of its call.
    pub fn changes_by<'a>(&'a self, run: &'a str) -> impl Iterator<Item = (usize, &'a Change, usize)> {
        let changes = self.changes.iter().enumerate().filter_map(|(index, it)| Some((index, &it.change, it.by?)));
        changes.filter(move |&(_, _, call)| self.is_within(call, run))
    }
}

/// Returns the id under which the journal of `top` lists a verb call of `run`.
pub(crate) fn call_name(top: &str, run: &str, call_id: impl std::fmt::Display) -> String {
    if run == top { call_id.to_string() } else { format!("{run}/{call_id}") }
}

/// The kernel's events, and the calls' indexes.
struct Events<'a> {
    of_paths: HashMap<&'a str, Vec<&'a FileEvent>>,
    /// By the summary's directory, and then by fingerprint.
    in_summaries: HashMap<&'a str, HashMap<u32, Vec<&'a FileEvent>>>,
    calls: HashMap<String, usize>,
    commands: HashMap<u32, Vec<usize>>,
}

impl Events<'_> {
    /// Whether the run had made a hard link to or from `path` by `time`.
    fn was_linked(&self, path: &Path, time: i64) -> bool {
        let events = self.of_paths.get(text::from_os(path).as_str());
        events.into_iter().flatten().any(|event| event.is_link && event.time <= time)
    }

    /// Returns the last event up to `time` that names `path`, or renames a directory above it.
    fn last(&self, path: &Path, time: i64) -> Option<&FileEvent> {
        if self.of_paths.is_empty() {
            return None;
        }
        let mut candidates = Vec::new();
        for (depth, above) in path.ancestors().enumerate() {
            let text = text::from_os(above);
            candidates.extend(self.of_paths.get(text.as_str()).map(|events| (events, depth == 0)));
            let Some(summarized) = self.in_summaries.get(text.as_str()) else { continue };
            for named in path.ancestors().take(depth) {
                let inside = named.strip_prefix(above).unwrap_or(named).as_os_str().as_encoded_bytes();
                candidates.extend(summarized.get(&fingerprint(inside)).map(|events| (events, named == path)));
            }
        }
        let latest = candidates.into_iter().filter_map(|(events, names_path)| {
            let earlier = &events[..events.partition_point(|event| event.time <= time)];
            earlier.iter().rev().find(|event| event.is_rename || names_path).copied()
        });
        latest.max_by_key(|event| event.time)
    }
}
