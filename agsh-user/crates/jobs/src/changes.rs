//! The messages to the recorder of changes, which is a thread of a top-level run's caller. The run's worker passes on
//! those of the broker. The caller and the worker outlive upgrades, so these may only gain variants and optional fields.
//!
//! Paths are absolute, and encoded by [`agsh_base::text::from_path`].

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The verb by which a run that cannot write asks for more. Such a run is recorded only from then on.
pub const REQUEST_VERB: &str = "request_capability";
/// The most paths in one reply.
pub const MAX_PATHS: usize = 20_000;

#[derive(Serialize, Deserialize)]
pub struct ToRecorder {
    pub request: Request,
    /// The ids of the run's background jobs that are running, if the request is the broker's.
    pub running_jobs: Option<Vec<String>>,
}

/// In each variant, `run` is the run that made the call: the recorder's own, or a descendant.
#[derive(Clone, Serialize, Deserialize)]
pub enum Request {
    CallBegins {
        run: String,
        call_id: u64,
        verb: String,
        text: String,
        target: String,
    },
    CallEnds {
        run: String,
        call_id: u64,
        job_id: Option<String>,
    },
    /// The run's own command is about to start a program. The message carries a pidfd of the new process.
    CommandBegins {
        argv: Vec<String>,
    },
    /// Lists what `run` and its descendants have changed.
    List {
        run: String,
    },
    /// Without `allowed`, only returns the steps. With it, carries out those of the steps that it lists.
    Undo {
        run: String,
        call_id: u64,
        selection: Selection,
        allowed: Option<Vec<UndoStep>>,
    },
}

/// Which changes to undo. Each field that is set narrows the choice.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Selection {
    /// The changes of this call.
    pub call: Option<String>,
    /// The changes of this call and of all after it.
    pub before: Option<String>,
    /// The changes at and beneath these paths.
    pub paths: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Reply {
    pub changed: Vec<ChangedPath>,
    pub steps: Vec<UndoStep>,
    pub left: Vec<LeftAlone>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ChangedPath {
    pub path: String,
    /// "made", "changed", "moved" or "removed".
    pub change: String,
    /// Where it was moved from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    pub calls: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct UndoStep {
    pub path: String,
    /// The bits of the rights that the run would need to take this step itself.
    pub need: u8,
    pub makes_link: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LeftAlone {
    pub path: String,
    pub why: String,
}

/// Directories that hold only what a tool installs or derives.
pub const REBUILDABLE: [&str; 13] = [
    "node_modules",
    "__pycache__",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
    ".tox",
    ".nox",
    ".gradle",
    ".next",
    ".nuxt",
    ".turbo",
    ".svelte-kit",
    ".parcel-cache",
];

/// Returns the number by which a summary in the log names a path. `inside` starts at the summary's directory.
pub fn fingerprint(inside: &[u8]) -> u32 {
    crc32fast::hash(inside)
}
