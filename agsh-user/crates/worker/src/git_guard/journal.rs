//! An undo log of one git process's changes to a work tree, for rolling back a checkout that cannot be completed.

use std::fs::File;
use std::io::{self, ErrorKind, Read as _};
use std::path::{Path, PathBuf};

use crate::git_guard::trust::Content;
use crate::git_guard::view::{DirEntry, RunView};

/// Limits on the old file content that one checkout keeps in memory, in total and for each file. Beyond them, a file is
/// kept as an open fd instead.
const MAX_BYTES: u64 = 128 << 20;
const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_OPEN_FILES: usize = 64;
const MAX_STEPS: usize = 500_000;

enum Step {
    Made(PathBuf),
    MadeDirectory(PathBuf),
    RemovedDirectory(PathBuf),
    Removed(PathBuf, Content),
    RemovedLarge(PathBuf, File, u32),
}

#[derive(Default)]
pub(crate) struct Journal {
    steps: Vec<Step>,
    bytes: u64,
    open_files: usize,
    /// Whether some change could not be recorded.
    is_incomplete: bool,
}

impl Journal {
    pub(crate) fn record_created(&mut self, path: PathBuf) {
        self.push(Step::Made(path));
    }

    pub(crate) fn record_created_directory(&mut self, path: PathBuf) {
        self.push(Step::MadeDirectory(path));
    }

    /// Records a directory that git is about to remove. The removal fails if the directory is not empty.
    pub(crate) fn record_removed_directory(&mut self, path: PathBuf) {
        if path.is_dir() {
            self.push(Step::RemovedDirectory(path));
        }
    }

    /// Saves the file or symlink at `entry`, which is about to be removed. Returns its content if that is kept in
    /// memory.
    pub(crate) fn save(&mut self, entry: &DirEntry) -> Option<Content> {
        let content = match (entry.directory.link_target(&entry.name), entry.directory.file(&entry.name)) {
            (Ok(target), _) => Content::Link(target),
            (_, Ok((file, mode))) => {
                let size = file.metadata().map_or(u64::MAX, |status| status.len());
                if size > MAX_FILE_BYTES || self.bytes + size > MAX_BYTES {
                    self.keep_open(entry.path(), file, mode);
                    return None;
                }
                let mut bytes = Vec::new();
                self.is_incomplete |= file.take(size).read_to_end(&mut bytes).is_err();
                self.bytes += size;
                Content::File { bytes, mode }
            }
            (_, Err(error)) => {
                self.is_incomplete |= error.kind() != ErrorKind::NotFound;
                return None;
            }
        };
        self.push(Step::Removed(entry.path(), content.clone()));
        Some(content)
    }

    fn keep_open(&mut self, path: PathBuf, file: File, mode: u32) {
        if self.open_files == MAX_OPEN_FILES {
            self.is_incomplete = true;
        } else {
            self.open_files += 1;
            self.push(Step::RemovedLarge(path, file, mode));
        }
    }

    fn push(&mut self, step: Step) {
        if self.steps.len() == MAX_STEPS {
            self.is_incomplete = true;
        } else {
            self.steps.push(step);
        }
    }

    /// Reverts the recorded changes, newest first. Returns whether everything was restored.
    pub(crate) fn undo(self, view: &RunView) -> bool {
        let mut is_restored = !self.is_incomplete;
        for step in self.steps.into_iter().rev() {
            let undone = match step {
                // A file that is a mount point cannot be removed. The preceding step has its old content, and
                // overwrites it.
                Step::Made(path) => {
                    remove(view, &path, false).or_else(|error| tolerate(error, ErrorKind::ResourceBusy))
                }
                Step::MadeDirectory(path) => {
                    remove(view, &path, true).or_else(|error| tolerate(error, ErrorKind::DirectoryNotEmpty))
                }
                Step::RemovedDirectory(path) => open_parent(view, &path.join("entry")).map(drop),
                Step::Removed(path, content) => {
                    open_parent(view, &path).and_then(|entry| write_content(view, &entry, &content))
                }
                Step::RemovedLarge(path, mut old, mode) => open_parent(view, &path)
                    .and_then(|entry| io::copy(&mut old, &mut entry.directory.new_file(&entry.name, mode)?).map(drop)),
            };
            is_restored &= undone.is_ok();
        }
        is_restored
    }
}

fn tolerate(error: io::Error, kind: ErrorKind) -> io::Result<()> {
    if error.kind() == kind { Ok(()) } else { Err(error) }
}

fn remove(view: &RunView, path: &Path, is_directory: bool) -> io::Result<()> {
    let removed = DirEntry::at(path).and_then(|DirEntry { directory, name }| {
        view.change(&directory, |dir| if is_directory { dir.remove_directory(&name) } else { dir.remove(&name) })
    });
    removed.or_else(|error| tolerate(error, ErrorKind::NotFound))
}

/// Opens the parent directory of `path`. Missing ancestors are recreated, since git removes directories that it has
/// emptied.
fn open_parent(view: &RunView, path: &Path) -> io::Result<DirEntry> {
    match DirEntry::at(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let DirEntry { directory, name } = open_parent(view, path.parent().ok_or(error)?)?;
            view.change(&directory, |dir| dir.make_directory(&name))?;
            DirEntry::at(path)
        }
        found => found,
    }
}

/// Creates a file or symlink with `content`. If the name still exists because it is a mount point, the file is
/// overwritten.
pub(crate) fn write_content(
    view: &RunView,
    DirEntry { directory, name }: &DirEntry,
    content: &Content,
) -> io::Result<()> {
    match content {
        Content::Link(target) => view.change(directory, |dir| dir.link(name, target)),
        Content::File { bytes, mode } => match view.change(directory, |dir| dir.create(name, bytes, Some(*mode))) {
            Err(error)
                if error.kind() == ErrorKind::AlreadyExists
                    && directory.read(name).is_ok_and(|(existing, _)| existing == *bytes) =>
            {
                Ok(())
            }
            Err(error) if error.kind() == ErrorKind::AlreadyExists && view.is_vetted(&directory.path.join(name)) => {
                view.unmounted(directory, error)?.overwrite(name, bytes, *mode)
            }
            result => result,
        },
    }
}
