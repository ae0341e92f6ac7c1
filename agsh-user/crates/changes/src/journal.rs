//! The record of one run or one undo: a file of JSON lines, which only grows.

use std::fs::{self, File};
use std::io::{ErrorKind, Write as _};
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::PathBuf;

use anyhow::{Context as _, bail};
use serde::{Deserialize, Serialize};

use crate::scope::Scope;
use crate::state::{Gap, State, path_text};
use crate::store::JournalFile;

/// The id of a run's own command, apart from the commands that it starts.
pub const OWN_COMMAND: &str = "c0";
/// How many of the paths that cannot be kept a journal names.
pub(crate) const MAX_NOT_KEPT: usize = 100;
/// A journal of this size gets no more checkpoints but the last. Its readers hold it in memory.
const FULL_BYTES: u64 = 128 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Header {
    /// The id of the run, or of the undo.
    pub id: String,
    pub scope: Scope,
    /// For an undo, the id of what it undoes.
    pub undoes: Option<String>,
    /// What the store had no copy of at the start. The list is cut, and `not_kept_count` is not.
    pub not_kept: Vec<NotKept>,
    pub not_kept_count: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NotKept {
    #[serde(with = "path_text")]
    pub path: PathBuf,
    pub why: Gap,
}

/// A verb call, or a command that the run's own command started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Call {
    /// `7` for a verb call, `c7` for a command, and `RUN/7` for a verb call of a descendant.
    pub id: String,
    /// The run that made it, which is never an engine.
    pub run: String,
    /// Empty for a command.
    pub verb: String,
    /// The command line, or the paths.
    pub text: String,
    /// The path that a file verb was given.
    pub target: String,
    /// A command's process id on the host.
    pub pid: u32,
    pub began: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    #[serde(with = "path_text")]
    pub path: PathBuf,
    pub before: State,
    pub after: State,
    /// The last time at which the path was found with no writer, or 0. No earlier kernel event explains this change.
    pub since: i64,
    /// The file's `ctime`, or 0 if it is gone.
    pub changed: i64,
    /// Whether the change may have been made through another hard link, so that no kernel event names this path.
    pub is_indirect: bool,
}

/// All that had changed since the previous checkpoint.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub time: i64,
    pub changes: Vec<Change>,
    /// The call that made the changes, if agsh made them itself.
    pub by: Option<String>,
    /// Whether it was taken some time after the run's end, because the run's caller was killed.
    pub is_late: bool,
    /// Whether checkpoints before it were left out, because the journal was full.
    pub is_overdue: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    Header(Header),
    Began(Call),
    /// The call has returned, and has left a job running.
    Detached(String),
    /// The call, and any job that it left, has ended.
    Ended {
        id: String,
        time: i64,
    },
    Checkpoint(Checkpoint),
    /// The directories that could be listed at the run's start and not at its end, so that their changes are unknown.
    Unlisted(Vec<NotKept>),
    /// The run has ended, or the undo has been carried out to its end.
    Closed,
}

pub struct Journal {
    pub header: Header,
    pub lines: Vec<Line>,
    /// The length of the whole lines.
    bytes: u64,
}

impl Journal {
    pub fn read(file: &JournalFile) -> anyhow::Result<Self> {
        let bytes = match fs::read(&file.path) {
            // Its run has just ended.
            Err(error) if error.kind() == ErrorKind::NotFound && file.is_open => fs::read(file.closed().path),
            read => read,
        };
        let name = file.path.display();
        let bytes = bytes.with_context(|| format!("cannot read {name}"))?;
        // A last line without its end is still being written, or its writer was killed.
        let whole = || bytes.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
        let parse = |(index, line)| {
            serde_json::from_slice(line).with_context(|| format!("{name} is damaged, in line {}", index + 1))
        };
        let mut lines = whole().enumerate().map(parse);
        let Some(Line::Header(header)) = lines.next().transpose()? else { bail!("{name} has no header") };
        Ok(Self { header, lines: lines.collect::<Result<_, _>>()?, bytes: whole().map(|line| line.len() as u64).sum() })
    }

    pub fn changes(&self) -> impl Iterator<Item = &Change> {
        self.lines.iter().flat_map(|line| match line {
            Line::Checkpoint(checkpoint) => checkpoint.changes.as_slice(),
            _ => &[],
        })
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.lines.last(), Some(Line::Closed))
    }
}

/// Appends to a journal. It holds a lock on the file, by which others tell a live run from one whose caller was killed.
pub(crate) struct Writer {
    pub location: JournalFile,
    file: File,
    bytes: u64,
}

impl Writer {
    pub(crate) fn create(location: JournalFile, header: Header) -> anyhow::Result<Self> {
        // The file gets its name only once it is locked and has its header.
        let unnamed = location.path.with_extension("new");
        let context = format!("cannot create {}", location.path.display());
        let file = File::options().append(true).create_new(true).mode(0o600).open(&unnamed).context(context.clone())?;
        file.lock().context(context.clone())?;
        let mut writer = Self { location, file, bytes: 0 };
        writer.append(&Line::Header(header))?;
        fs::rename(&unnamed, &writer.location.path).context(context)?;
        Ok(writer)
    }

    /// Takes over an open journal. Returns `None` if its writer is alive, or has just closed it.
    pub(crate) fn take_over(location: &JournalFile) -> anyhow::Result<Option<(Self, Journal)>> {
        let Ok(file) = File::options().append(true).open(&location.path) else { return Ok(None) };
        if file.try_lock().is_err() || !location.path.exists() {
            return Ok(None);
        }
        let journal = Journal::read(location)?;
        file.set_len(journal.bytes)?;
        Ok(Some((Self { location: location.clone(), file, bytes: journal.bytes }, journal)))
    }

    pub(crate) fn is_full(&self) -> bool {
        self.bytes >= FULL_BYTES
    }

    pub(crate) fn append(&mut self, line: &Line) -> anyhow::Result<()> {
        let mut bytes = serde_json::to_vec(line)?;
        bytes.push(b'\n');
        if let Err(error) = self.file.write_all(&bytes) {
            // On a full disk, part of the line would damage the next one.
            let _ = self.file.set_len(self.bytes);
            return Err(error).context(format!("cannot write {}", self.location.path.display()));
        }
        self.bytes += bytes.len() as u64;
        Ok(())
    }

    pub(crate) fn close(mut self) -> anyhow::Result<JournalFile> {
        self.append(&Line::Closed)?;
        let closed = self.location.closed();
        fs::rename(&self.location.path, &closed.path)
            .with_context(|| format!("cannot create {}", closed.path.display()))?;
        let _ = fs::remove_file(self.location.first_tree());
        Ok(closed)
    }
}
