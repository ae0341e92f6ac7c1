//! The messages between a worker and the broker. A worker keeps running through upgrades of the services, so these
//! messages may gain variants and optional fields, but must not change in any other way.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::changes;
use crate::commands::Ticket;
use crate::details::{Edit, Exec, FollowRequest, Program, ReadRange, Search, SearchScope, SocketJob};

/// The most background jobs that may run at once. Each has a thread, a subreaper process and an output buffer, which
/// all count against the run's limits.
pub const MAX_RUNNING_JOBS: usize = 32;

/// The work that the broker asks a worker to do for a verb. Paths are absolute, and encoded by
/// [`agsh_base::text::from_path`].
#[derive(Serialize, Deserialize)]
pub enum Job {
    ReadFile {
        path: String,
        part: ReadRange,
    },
    WriteFile {
        path: String,
        content: String,
        /// Whether the run's current grants allow writing both the file and a temporary file in its directory.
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
    Find(SearchScope),
    Search(Search),
    /// Sets an environment variable, or removes it if `value` is `None`.
    SetEnv {
        name: String,
        value: Option<String>,
    },
    Exec(Exec),
    /// `Exec` for a program with variables of its own. A worker that does not know them refuses this variant, where it
    /// would ignore the field and run the program without them.
    ExecWithEnv(Exec),
    Socket(SocketJob),
    /// Measures the memory of the run's processes in bytes, counting each shared page once. The result is `None` if
    /// the run cannot read `/proc`.
    MeasureMemory,
    /// Starts a background job. The remaining variants operate on background jobs too.
    Start(Program),
    /// As `ExecWithEnv` is to `Exec`.
    StartWithEnv(Program),
    Follow(FollowRequest),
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
    /// Passes a request on to the recorder of changes, in the run's caller.
    Changes(changes::Request),
    /// Finds the process of the run that holds the socket with this inode number. The reply carries a pidfd of it and,
    /// if it belongs to a command that the run's own command started, a pidfd of that.
    FindSocket(u64),
    /// Waits until a command with a higher id is held, or an approved one has ended that is not in `ended`.
    WatchCommands {
        after: u64,
        ended: Vec<u32>,
    },
    /// Replaces the tickets. The result is the ids of the commands that are still held.
    ApproveCommands(Vec<Ticket>),
    /// Fails the start of a held command.
    RefuseCommand(u64),
    /// Starts an MCP server. The reply carries the pipes of its standard input, output and error, and a socket whose
    /// closing ends it.
    StartServer(Program),
    /// For the Landlock tier. It has the cause of each switch that is thrown. The result has the index of each further
    /// switch that a verb's read has thrown, with the path.
    SyncSwitches(Vec<Option<String>>),
    /// Like [`SocketJob::Lend`], for a process with these marks.
    LendMarked(Vec<SocketAddr>, u32),
}

impl Job {
    pub fn exec(exec: Exec) -> Self {
        if exec.program.env.is_empty() { Self::Exec(exec) } else { Self::ExecWithEnv(exec) }
    }

    pub fn start(program: Program) -> Self {
        if program.env.is_empty() { Self::Start(program) } else { Self::StartWithEnv(program) }
    }
}

/// A message that a worker sends in response to a job. `Done` is always the last.
#[derive(Serialize, Deserialize)]
pub enum Reply<T> {
    Progress(String),
    /// The worker could not start a thread for this connection, and will close it after this job.
    Closing,
    /// The first message on a connection: the id of the thread that serves it, as the kernel's events give it.
    Thread(u32),
    Done(Done<T>),
}

#[derive(Serialize, Deserialize)]
pub struct Done<T> {
    /// The origin in the kernel's events for this job, by which the broker finds the job's denials.
    pub origin: u32,
    pub result: Result<T, Failure>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// What could not be done, to what, and why.
    pub message: String,
    /// Set if permission was denied: the real path, and the bits of the rights that were needed on it.
    pub refused: Option<(String, u8)>,
    /// Set if a file was not found: the path up to its first component that does not exist.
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
