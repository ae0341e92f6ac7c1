//! Reads what is at a path, and copies a file's content into the store.

use std::fs::File;
use std::io::{self, ErrorKind, Read as _, Seek as _};
use std::os::fd::AsFd as _;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use agsh_base::text;
use agsh_sys::{clock, lease};
use nix::errno::Errno;
use nix::fcntl::readlinkat;
use nix::sys::stat::SFlag;

use crate::scope::Scope;
use crate::state::{Content, Gap, Stamp, State, Status};
use crate::store::Store;
use crate::tree::Entry;
use crate::{git_index, no_follow};

/// An index of this size lists about two million files.
const MAX_INDEX_BYTES: u64 = 256 << 20;

/// What to do about a file that some process has open for writing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writers {
    /// Do not find out.
    Ignore,
    Report,
    /// Report it, and leave the file unread.
    Skip,
}

pub(crate) struct Captured {
    /// `None` if the file was skipped, or was replaced just then. The next checkpoint must look again.
    pub entry: Option<Entry>,
    pub may_have_writer: bool,
}

pub(crate) struct Capturer<'a> {
    pub store: &'a Store,
    pub scope: &'a Scope,
    /// How many more bytes may be kept.
    pub room: &'a AtomicU64,
    pub writers: Writers,
}

/// Returns the state of anything but a regular file. A socket counts as absent, since only its server can restore it.
pub(crate) fn state_without_content(path: &Path, status: &Status) -> nix::Result<State> {
    Ok(match status.kind {
        SFlag::S_IFDIR => State::Directory { mode: status.mode },
        SFlag::S_IFIFO => State::Pipe { mode: status.mode },
        SFlag::S_IFSOCK => State::Absent,
        SFlag::S_IFLNK => {
            let (parent, name) = no_follow::parent(path)?;
            State::Link { target: text::from_path(readlinkat(parent, name)?) }
        }
        _ => status.not_kept(Gap::Device),
    })
}

/// Returns the state of the regular file `file`, whose content is known.
pub(crate) fn file_state(
    scope: &Scope,
    path: &Path,
    mut file: &File,
    mode: u32,
    content: Content,
) -> io::Result<State> {
    if scope.is_git_index(path) && content.size <= MAX_INDEX_BYTES {
        let mut bytes = Vec::new();
        file.rewind()?;
        file.take(content.size).read_to_end(&mut bytes)?;
        if let Some(staged) = git_index::staged(&bytes) {
            return Ok(State::GitIndex { mode, content, staged: staged.into() });
        }
    }
    Ok(State::File { mode, content })
}

impl Capturer<'_> {
    /// `status` is what the scan found, and `known` is the tree's entry.
    pub(crate) fn capture(&self, path: &Path, status: &Status, known: Option<&Entry>) -> Captured {
        let now = clock::file_time_now();
        let entry = |state, stamp: Stamp| Some(Entry { state, stamp, is_settled: stamp.is_settled_at(now) });
        if status.kind != SFlag::S_IFREG {
            // The stamp is older than `now`, but the target of a link never changes.
            let state = state_without_content(path, status).ok();
            return Captured { entry: state.and_then(|state| entry(state, status.stamp)), may_have_writer: false };
        }
        let (file, status) = match no_follow::regular_file(path) {
            Ok(opened) => opened,
            // `EAGAIN` means that a file verb holds a lease.
            Err(errno) if no_follow::is_missing(errno) || errno == Errno::EAGAIN => {
                return Captured { entry: None, may_have_writer: true };
            }
            Err(_) => {
                return Captured {
                    entry: entry(status.not_kept(Gap::Unreadable), status.stamp),
                    may_have_writer: false,
                };
            }
        };
        let writer = if self.writers == Writers::Ignore { Ok(false) } else { lease::has_writer(file.as_fd()) };
        if self.writers == Writers::Skip && writer == Ok(true) {
            return Captured { entry: None, may_have_writer: true };
        }
        let state = self.keep(path, &file, &status, known).unwrap_or_else(|why| status.not_kept(why));
        Captured { entry: entry(state, status.stamp), may_have_writer: writer != Ok(false) }
    }

    fn keep(&self, path: &Path, file: &File, status: &Status, known: Option<&Entry>) -> Result<State, Gap> {
        let size = status.stamp.size;
        if size > self.store.settings.max_file_size {
            return Err(Gap::TooLarge);
        }
        let old = known.and_then(|known| known.state.content());
        let charge = |room: u64| room.checked_sub(size);
        self.room.fetch_update(Ordering::Relaxed, Ordering::Relaxed, charge).map_err(|_| Gap::NoRoom)?;
        let kept = self.store.objects.put(file, size).and_then(|content| {
            // During a run, a file that has only been touched takes no room.
            if old == Some(content) && self.writers != Writers::Ignore {
                self.room.fetch_add(size, Ordering::Relaxed);
            }
            file_state(self.scope, path, file, status.mode, content)
        });
        kept.map_err(|error| match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Gap::NoRoom,
            _ => Gap::Unreadable,
        })
    }
}
