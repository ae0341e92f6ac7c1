//! Learns from inotify which paths have changed, so that a checkpoint need not scan the tree.
//!
//! The audit log cannot serve for this. The Landlock tier has no kernel events, the other tier may lose some, and
//! neither says what was changed from outside the run.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex};

use agsh_base::sync::lock;
use agsh_sys::path::proc_fd_path;
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};

/// A new or removed name.
const NAME_EVENTS: AddWatchFlags =
    AddWatchFlags::IN_CREATE.union(AddWatchFlags::IN_DELETE).union(AddWatchFlags::IN_MOVE);
/// A write through a memory mapping causes no event but `IN_CLOSE_WRITE`.
const EVENTS: AddWatchFlags =
    NAME_EVENTS.union(AddWatchFlags::IN_MODIFY).union(AddWatchFlags::IN_CLOSE_WRITE).union(AddWatchFlags::IN_ATTRIB);
/// This many watches fit any host's limit, so the limit is not looked up for fewer.
const FEW_WATCHES: usize = 1024;
/// The most reads of the queue at a time. Each takes about a hundred events, and a run can keep the queue from emptying.
const MAX_READS: usize = 1024;

/// A quarter of the user's watches. Editors and dev servers need the rest.
static MAX_WATCHES: LazyLock<usize> = LazyLock::new(|| {
    let limit = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches").unwrap_or_default();
    limit.trim().parse::<usize>().unwrap_or(0) / 4
});

/// How much to look at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Depth {
    Entry,
    /// The entry and, if it is a directory, all that is beneath it.
    Subtree,
}

pub(crate) struct Watcher {
    inotify: Inotify,
    directories: Mutex<HashMap<WatchDescriptor, PathBuf>>,
    /// Set once a directory could not be watched. The watcher is then of no use.
    is_incomplete: AtomicBool,
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}

impl Watcher {
    /// Returns `None` if the user has no inotify instance left.
    pub(crate) fn new() -> Option<Self> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok()?;
        Some(Self { inotify, directories: Mutex::default(), is_incomplete: AtomicBool::new(false) })
    }

    pub(crate) fn is_complete(&self) -> bool {
        !self.is_incomplete.load(Ordering::Relaxed)
    }

    /// Watches the open directory, which is at `path`. Call this before listing it, so that no change falls in between.
    ///
    /// A directory that has moved keeps its watch, and gets its new path here. One that has left the tree keeps the old
    /// path, and so causes only a needless look at that path.
    pub(crate) fn watch(&self, directory: BorrowedFd<'_>, path: &Path) {
        if !self.is_complete() {
            return;
        }
        let has_room = self.inotify.add_watch(&proc_fd_path(&directory), EVENTS).is_ok_and(|watch| {
            let mut directories = lock(&self.directories);
            directories.insert(watch, path.into());
            directories.len() < FEW_WATCHES || directories.len() < *MAX_WATCHES
        });
        self.is_incomplete.fetch_or(!has_room, Ordering::Relaxed);
    }

    /// Adds the paths that have changed since the last call to `dirty`. Returns false if some may be missing.
    pub(crate) fn drain(&self, dirty: &mut BTreeMap<PathBuf, Depth>) -> bool {
        let mut directories = lock(&self.directories);
        let mut is_exact = true;
        for _ in 0..MAX_READS {
            let events = match self.inotify.read_events() {
                Ok(events) => events,
                Err(errno) => return is_exact && errno == Errno::EAGAIN,
            };
            for event in events {
                is_exact &= !event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW);
                if event.mask.contains(AddWatchFlags::IN_IGNORED) {
                    directories.remove(&event.wd);
                }
                let Some((directory, name)) = directories.get(&event.wd).zip(event.name) else { continue };
                let depth = if event.mask.intersects(NAME_EVENTS) { Depth::Subtree } else { Depth::Entry };
                let known = dirty.entry(directory.join(name)).or_insert(depth);
                *known = depth.max(*known);
            }
        }
        false
    }
}
