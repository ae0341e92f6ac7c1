//! One run's events, read from the log.

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Event, RunStarted};
use agsh_base::text;
use prost::Message as _;

/// The name of the field in a logged digest that holds the hash of the [`portable`] form of the text.
pub const PORTABLE_HASH_FIELD: &str = "portable_sha256";

#[derive(Debug, thiserror::Error)]
#[error("the run's events take over {mebibytes} MiB, which is too much to compare here")]
pub struct TooLong {
    mebibytes: usize,
}

/// The events of one run, held in memory.
pub struct RunHistory {
    pub run_id: String,
    pub uid: u32,
    pub enforcement: String,
    pub started: RunStarted,
    /// Every event of the run except `RunStarted`.
    pub events: Vec<Event>,
    is_pruned: bool,
    bytes: usize,
}

impl RunHistory {
    /// Starts a history, or returns `None` if `first` is not a `RunStarted` event. `pruned_through` is the sequence
    /// number up to which retention has dropped events.
    pub fn begin(first: Event, pruned_through: u64) -> Option<Self> {
        let Event { seq, run_id, uid, enforcement, kind: Some(Kind::RunStarted(started)), .. } = first else {
            return None;
        };
        Some(Self { run_id, uid, enforcement, started, events: Vec::new(), is_pruned: seq <= pruned_through, bytes: 0 })
    }

    /// Appends an event. The whole history is held in memory, so this fails once the events take `mebibytes` MiB.
    pub fn add(&mut self, event: Event, mebibytes: usize) -> Result<(), TooLong> {
        self.bytes += event.encoded_len() + size_of::<Event>();
        self.events.push(event);
        if self.bytes >> 20 >= mebibytes { Err(TooLong { mebibytes }) } else { Ok(()) }
    }

    pub fn kinds(&self) -> impl Iterator<Item = (u64, &Kind)> {
        self.events.iter().filter_map(|event| Some((event.seq, event.kind.as_ref()?)))
    }

    pub fn has_kernel_events(&self) -> bool {
        self.enforcement.starts_with("bpf")
    }

    /// Returns whether the run's reads were logged, which needs the BPF tier and `--record`.
    pub fn has_reads(&self) -> bool {
        self.has_kernel_events() && !self.started.recording.is_empty()
    }

    /// Whether no event has been pruned, lost or summed up.
    pub fn is_whole(&self) -> bool {
        !self.is_pruned && !self.kinds().any(|(_, kind)| matches!(kind, Kind::EventsLost(_))) && !self.has_summaries()
    }

    fn has_summaries(&self) -> bool {
        self.kinds().any(|(_, kind)| matches!(kind, Kind::KernelAllowed(allowed) if allowed.summary.is_some()))
    }

    /// Returns a message for each reason why the events may be incomplete.
    pub fn gaps(&self) -> Vec<String> {
        let lost = self
            .kinds()
            .map(|(_, kind)| if let Kind::EventsLost(lost) = kind { lost.allowed + lost.denied } else { 0 });
        let lost: u64 = lost.sum();
        let run = &self.run_id;
        let mut gaps = Vec::new();
        if self.is_pruned {
            gaps.push(format!("retention has dropped some events of run {run}"));
        }
        if lost > 0 {
            gaps.push(format!("{lost} events of run {run} were lost"));
        }
        if self.has_summaries() {
            gaps.push(format!("the log only sums up some changes of run {run}; with --record it names each file"));
        }
        if !self.kinds().any(|(_, kind)| matches!(kind, Kind::RunEnded(_))) {
            gaps.push(format!("run {run} has no end in the log"));
        }
        gaps
    }

    pub fn portable(&self, text: &str) -> String {
        portable(text, &self.started.workspace, &self.run_id)
    }
}

/// Replaces the workspace's path and the run's id in `text` with placeholders, so that it is comparable across runs.
pub fn portable(text: &str, workspace: &str, run_id: &str) -> String {
    text::replace_path(text, workspace, "${workspace}").replace(run_id, "${run}")
}
