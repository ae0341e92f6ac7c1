//! The layout of a user's store.
//!
//! ```text
//! format.json                 the version of all that follows
//! lock                        held shared while objects are added and referred to, and exclusively for pruning
//! usage.json                  the store's size, and when it was last pruned
//! objects/ab/cdef…            the contents of files, by SHA-256
//! workspaces/HASH/tree        the workspace as the latest start found it
//! workspaces/HASH/open/NAME   the journal of a run that has not been seen to end, and NAME.tree, its first tree
//! workspaces/HASH/NAME        any other journal. NAME is its start time, `-`, and the id of its run or undo.
//! ```

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt as _, MetadataExt as _};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;

use agsh_base::atomic_file;
use agsh_base::hash::sha256_hex;
use anyhow::{Context as _, ensure};
use nix::unistd::geteuid;

use crate::objects::Objects;
use crate::settings::Settings;

pub(crate) const FORMAT: u32 = 1;
const OPEN: &str = "open";
const HASH_DIGITS: usize = 32;
/// The store leaves this much of its disk free, or a twentieth if that is less.
const RESERVE_BYTES: u64 = 1 << 30;

pub struct Store {
    pub(crate) root: PathBuf,
    pub(crate) objects: Objects,
    pub settings: Settings,
}

/// One workspace's directory in the store.
#[derive(Clone)]
pub struct WorkspaceDir(pub(crate) PathBuf);

/// Where a journal is, and what its file's name says.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JournalFile {
    pub started: i64,
    pub id: String,
    pub is_undo: bool,
    pub is_open: bool,
    pub(crate) path: PathBuf,
}

pub(crate) fn make_directory(path: &Path) -> anyhow::Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("cannot create {}", path.display()))
}

pub(crate) fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

impl Store {
    /// Opens this user's store at `root`, and creates it if there is none.
    pub fn open(root: PathBuf, settings: Settings) -> anyhow::Result<Self> {
        make_directory(&root)?;
        // Whoever else owned it could read the copies, and choose what an undo writes.
        let owner = |status: std::io::Result<fs::Metadata>| status.ok().map(|status| status.uid());
        let owners = [owner(root.symlink_metadata()), owner(root.metadata())];
        ensure!(owners == [Some(geteuid().as_raw()); 2], "{} belongs to another user", root.display());
        let objects = Objects { directory: root.join("objects"), added: AtomicU64::new(0) };
        let store = Self { root, objects, settings };
        let format_file = store.root.join("format.json");
        if atomic_file::load::<Option<String>>(&format_file, FORMAT)?.is_none() {
            make_directory(&store.objects.directory)?;
            let lock = store.lock_file()?;
            lock.lock()?;
            atomic_file::store(&format_file, FORMAT, &"what agsh's runs have changed")?;
        }
        Ok(store)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Returns how much more of its disk the store may take.
    pub(crate) fn free_bytes(&self) -> u64 {
        let disk = nix::sys::statvfs::statvfs(&self.root).ok().filter(|disk| disk.blocks() > 0);
        disk.map_or(u64::MAX, |disk| {
            let reserve = RESERVE_BYTES.min(disk.blocks() * disk.fragment_size() / 20);
            (disk.blocks_available() * disk.fragment_size()).saturating_sub(reserve)
        })
    }

    pub(crate) fn lock_file(&self) -> anyhow::Result<File> {
        let path = self.root.join("lock");
        File::options()
            .append(true)
            .create(true)
            .read(true)
            .open(&path)
            .with_context(|| format!("cannot open {}", path.display()))
    }

    /// Keeps the store from being pruned until the result is dropped.
    pub(crate) fn hold(&self) -> anyhow::Result<File> {
        let lock = self.lock_file()?;
        lock.lock_shared().context("cannot lock the store of changes")?;
        Ok(lock)
    }

    pub fn workspace_dir(&self, workspace: &Path) -> WorkspaceDir {
        let hash = sha256_hex(workspace.as_os_str().as_encoded_bytes());
        WorkspaceDir(self.root.join("workspaces").join(&hash[..HASH_DIGITS]))
    }

    pub(crate) fn workspaces(&self) -> impl Iterator<Item = WorkspaceDir> {
        entries(&self.root.join("workspaces")).map(WorkspaceDir)
    }

    /// Finds the journal of a run or an undo, in any workspace.
    pub fn find(&self, id: &str) -> Option<JournalFile> {
        self.workspaces().flat_map(|workspace_dir| workspace_dir.journals()).find(|journal| journal.id == id)
    }

    /// Finds the latest run in `directory` or, if none was there, in the nearest directory above it.
    pub fn latest_run(&self, directory: &Path) -> Option<JournalFile> {
        directory
            .ancestors()
            .find_map(|workspace| self.workspace_dir(workspace).journals().into_iter().rfind(|it| !it.is_undo))
    }
}

impl WorkspaceDir {
    pub(crate) fn tree(&self) -> PathBuf {
        self.0.join("tree")
    }

    pub(crate) fn open_directory(&self) -> PathBuf {
        self.0.join(OPEN)
    }

    pub(crate) fn open_journals(&self) -> Vec<JournalFile> {
        entries(&self.open_directory()).filter_map(|path| JournalFile::at(path, true)).collect()
    }

    /// Returns all journals, oldest first.
    pub fn journals(&self) -> Vec<JournalFile> {
        let mut journals = self.open_journals();
        journals.extend(entries(&self.0).filter_map(|path| JournalFile::at(path, false)));
        journals.sort();
        journals
    }

    /// Names a new journal. That of a run starts out open.
    pub(crate) fn new_journal(&self, id: &str, started: i64, is_undo: bool) -> JournalFile {
        let directory = if is_undo { self.0.clone() } else { self.open_directory() };
        let path = directory.join(format!("{started}-{id}.{}", if is_undo { "undo" } else { "run" }));
        JournalFile { started, id: id.into(), is_undo, is_open: !is_undo, path }
    }
}

impl JournalFile {
    fn at(path: PathBuf, is_open: bool) -> Option<Self> {
        let (name, kind) = path.file_name()?.to_str()?.split_once('.')?;
        let (started, id) = name.split_once('-').filter(|_| ["run", "undo"].contains(&kind))?;
        Some(Self { started: started.parse().ok()?, id: id.into(), is_undo: kind == "undo", is_open, path })
    }

    pub(crate) fn workspace_dir(&self) -> WorkspaceDir {
        WorkspaceDir(self.path.ancestors().nth(if self.is_open { 2 } else { 1 }).unwrap_or(&self.path).into())
    }

    /// The tree at the start of the run. Only an open journal has it.
    pub(crate) fn first_tree(&self) -> PathBuf {
        self.path.with_extension("tree")
    }

    /// Returns where the journal is once it is closed.
    pub(crate) fn closed(&self) -> Self {
        let path = self.workspace_dir().0.join(self.path.file_name().unwrap_or_default());
        Self { is_open: false, path, ..self.clone() }
    }
}
