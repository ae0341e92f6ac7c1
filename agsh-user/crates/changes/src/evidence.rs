//! What the audit log says about a run and its descendants. The caller of this crate reads the log.

use serde::Serialize;

pub trait LogReader: Send {
    /// Fails if the log cannot be read, or no longer has the run's start.
    fn evidence(&self, run: &str) -> anyhow::Result<Evidence>;
}

#[derive(Default)]
pub struct Evidence {
    /// The run, and then its descendants in the order of their starts.
    pub runs: Vec<Member>,
    /// Each run's are in order.
    pub files: Vec<FileEvent>,
    /// Whether `files` has every change that the runs made. The Landlock tier has no such events, and the other tier
    /// drops some in a flood.
    pub has_all_events: bool,
    pub connections: Vec<Connection>,
}

impl Evidence {
    /// Adds the files that a summary names by their fingerprints. `directory` is the summary as an event.
    pub fn add_summary(&mut self, directory: &FileEvent, changed: &[u32], moved: &[u32]) {
        for (fingerprints, is_rename) in [(changed, false), (moved, true)] {
            let file = |&fingerprint| FileEvent { fingerprint: Some(fingerprint), is_rename, ..directory.clone() };
            self.files.extend(fingerprints.iter().map(file));
        }
    }
}

#[derive(Clone, Default)]
pub struct Member {
    pub id: String,
    /// Empty for a top-level run.
    pub parent: String,
    pub is_engine: bool,
    pub command: String,
    pub started: i64,
    pub ended: Option<i64>,
}

/// Where in a run an event came from, as the event says.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Source {
    pub run: String,
    pub call_id: u64,
    pub command_pid: u32,
}

/// The kernel allowed a change to a file.
#[derive(Clone)]
pub struct FileEvent {
    pub time: i64,
    /// As `agsh_base::text::from_os` writes it.
    pub path: String,
    /// If the event is a summary, `path` is its directory, and this stands for the rest of the file's path.
    pub fingerprint: Option<u32>,
    /// A rename also changes all that is beneath the path.
    pub is_rename: bool,
    /// After a hard link, the file can be changed under another name.
    pub is_link: bool,
    pub source: Source,
}

pub struct Connection {
    pub time: i64,
    /// A name or an address, with a port.
    pub host: String,
    pub source: Source,
}
