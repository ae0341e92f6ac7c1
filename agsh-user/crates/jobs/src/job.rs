//! What a worker exchanges with the broker. A worker outlives upgrades of the services, so these messages may gain
//! variants and optional fields, and must not otherwise change.

use serde::{Deserialize, Serialize};

use crate::details::{Edit, Exec, Follow, Part, Program, Scope, Search, SocketJob};

/// Each job has a thread, a keeper and its output, which all count against the run's limits.
pub const MAX_RUNNING_JOBS: usize = 32;

/// Work for a verb. Paths are absolute, and spelled as by [`crate::text::from_path`].
#[derive(Serialize, Deserialize)]
pub enum Job {
    ReadFile {
        path: String,
        part: Part,
    },
    WriteFile {
        path: String,
        content: String,
        /// The run may now write both the file and a temporary name beside it.
        #[serde(default)]
        may_stage: bool,
    },
    ListDir {
        path: String,
        max_entries: usize,
    },
    /// Finds the real path of a directory that the run may read.
    OpenDir {
        path: String,
    },
    FileFacts {
        path: String,
    },
    EditFile {
        path: String,
        edits: Vec<Edit>,
        dry_run: bool,
        #[serde(default)]
        may_stage: bool,
    },
    MakeDir {
        path: String,
    },
    Move {
        from: String,
        to: String,
        overwrite: bool,
    },
    Remove {
        path: String,
        recursive: bool,
    },
    Find(Scope),
    Search(Search),
    /// `None` removes the variable.
    SetEnv {
        name: String,
        value: Option<String>,
    },
    Exec(Exec),
    Socket(SocketJob),
    /// These five are about background jobs.
    Start(Program),
    Follow(Follow),
    List,
    Feed {
        job_id: String,
        input: String,
        close: bool,
        wait_millis: u64,
    },
    Kill {
        job_id: String,
        grace_millis: u64,
    },
}

/// What a worker sends for a job. `Done` comes last.
#[derive(Serialize, Deserialize)]
pub enum Reply<T> {
    Progress(String),
    /// The worker has no thread for this connection, and will hang up.
    Closing,
    Done(Done<T>),
}

#[derive(Serialize, Deserialize)]
pub struct Done<T> {
    /// What the kernel's events for this job have as their origin.
    pub origin: u32,
    pub result: Result<T, Failure>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    /// What could not be done, to what, and why.
    pub message: String,
    /// If permission was refused: the real path, and the rights that were needed there.
    pub refused: Option<(String, u8)>,
    /// If something was not found: the path up to the first name that does not exist.
    pub missing: Option<String>,
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), refused: None, missing: None }
    }

    pub fn too_many_jobs() -> Self {
        Self::new(format!("a run may have {MAX_RUNNING_JOBS} jobs at once; end one with kill_process"))
    }
}
