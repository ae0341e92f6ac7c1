//! One run's events, read from the log.

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Event, RunStarted};
use agsh_base::text;
use prost::Message as _;

/// The field of a digest that has the hash of the [`portable`] text.
pub const PORTABLE: &str = "portable_sha256";

#[derive(Debug, thiserror::Error)]
#[error("the run's events take over {mebibytes} MiB, which is too much to compare here")]
pub struct TooLong {
    mebibytes: usize,
}

/// One run's events.
pub struct RunHistory {
    pub run_id: String,
    pub uid: u32,
    pub enforcement: String,
    pub started: RunStarted,
    /// All but its start.
    pub events: Vec<Event>,
    is_pruned: bool,
    bytes: usize,
}

impl RunHistory {
    /// `None` unless `first` is a run's start. Retention has dropped the events up to `pruned_through`.
    pub fn begin(first: Event, pruned_through: u64) -> Option<Self> {
        let Event { seq, run_id, uid, enforcement, kind: Some(Kind::RunStarted(started)), .. } = first else {
            return None;
        };
        Some(Self { run_id, uid, enforcement, started, events: Vec::new(), is_pruned: seq <= pruned_through, bytes: 0 })
    }

    /// All of a story is in memory, so its events may take no more than `mebibytes`.
    pub fn add(&mut self, event: Event, mebibytes: usize) -> Result<(), TooLong> {
        self.bytes += event.encoded_len() + size_of::<Event>();
        self.events.push(event);
        if self.bytes >> 20 >= mebibytes { Err(TooLong { mebibytes }) } else { Ok(()) }
    }

    pub fn kinds(&self) -> impl Iterator<Item = (u64, &Kind)> {
        self.events.iter().filter_map(|event| Some((event.seq, event.kind.as_ref()?)))
    }

    pub fn has_kernel_events(&self) -> bool {
        self.enforcement == "bpf"
    }

    pub fn has_reads(&self) -> bool {
        self.has_kernel_events() && !self.started.recording.is_empty()
    }

    /// Why the events may not be all that the run did.
    pub fn gaps(&self) -> Vec<String> {
        let lost = self
            .kinds()
            .map(|(_, kind)| if let Kind::EventsLost(lost) = kind { lost.allowed + lost.denied } else { 0 });
        let (lost, run) = (lost.sum::<u64>(), &self.run_id);
        let gaps = [
            (self.is_pruned, format!("retention has dropped some events of run {run}")),
            (lost > 0, format!("{lost} events of run {run} were lost")),
            (
                !self.kinds().any(|(_, kind)| matches!(kind, Kind::RunEnded(_))),
                format!("run {run} has no end in the log"),
            ),
        ];
        gaps.into_iter().filter_map(|(holds, gap)| holds.then_some(gap)).collect()
    }

    pub fn portable(&self, text: &str) -> String {
        portable(text, &self.started.workspace, &self.run_id)
    }
}

/// `text` as it would be in any run, in any workspace.
pub fn portable(text: &str, workspace: &str, run_id: &str) -> String {
    text::replace_path(text, workspace, "${workspace}").replace(run_id, "${run}")
}
