//! The last known state of every recorded path. It is kept between runs, so that a start reads only what has changed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};

use anyhow::Context as _;
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteBuf, Bytes};

use crate::state::{Gap, Stamp, State};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub state: State,
    pub stamp: Stamp,
    /// Whether `state` can be trusted for as long as the file has this stamp.
    pub is_settled: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Listing {
    pub entries: BTreeMap<ByteBuf, Entry>,
    /// Set if the directory could not be listed, and so may have further entries.
    pub gap: Option<Gap>,
}

/// A root is an entry in the listing of its parent, which is never scanned.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Tree {
    /// The boot in which the store was last known to have every object of this tree.
    pub boot: i64,
    directories: HashMap<ByteBuf, Listing>,
    #[serde(skip)]
    pub is_unsaved: bool,
    /// The inodes with several links that [`Self::set`] has added, changed or removed.
    #[serde(skip)]
    pub touched_links: HashSet<u64>,
}

pub(crate) fn key(name: &(impl AsRef<OsStr> + ?Sized)) -> &Bytes {
    Bytes::new(name.as_ref().as_bytes())
}

impl Entry {
    fn shared_inode(&self) -> Option<u64> {
        self.stamp.has_other_links.then_some(self.stamp.inode)
    }
}

impl Listing {
    /// Returns each entry with its path, given the directory's.
    pub(crate) fn children<'a>(&'a self, directory: &'a Path) -> impl Iterator<Item = (PathBuf, &'a Entry)> {
        self.entries.iter().map(|(name, entry)| (directory.join(OsStr::from_bytes(name)), entry))
    }
}

impl Tree {
    /// Returns `None` if there is no such file, or if it is damaged, as after a power cut.
    pub(crate) fn load(path: &Path) -> anyhow::Result<Option<Self>> {
        match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => Ok(rmp_serde::from_slice(&read.with_context(|| format!("cannot read {}", path.display()))?).ok()),
        }
    }

    pub(crate) fn save(&self, path: &Path) -> anyhow::Result<()> {
        fs::write(path, rmp_serde::to_vec(self)?).with_context(|| format!("cannot write {}", path.display()))
    }

    pub(crate) fn listing(&self, directory: &Path) -> Option<&Listing> {
        self.directories.get(key(directory))
    }

    pub(crate) fn get(&self, path: &Path) -> Option<&Entry> {
        self.listing(path.parent()?)?.entries.get(key(path.file_name()?))
    }

    pub(crate) fn is_directory(&self, path: &Path) -> bool {
        self.get(path).is_some_and(|entry| entry.state.is_directory())
    }

    /// Makes the next scan read the file at `path`, whatever its stamp.
    pub(crate) fn distrust(&mut self, path: &Path) {
        let listing = path.parent().and_then(|parent| self.directories.get_mut(key(parent)));
        if let Some(entry) =
            listing.zip(path.file_name()).and_then(|(listing, name)| listing.entries.get_mut(key(name)))
        {
            entry.is_settled = false;
        }
    }

    /// As [`Self::distrust`], for each entry whose state `is_doubtful`.
    pub(crate) fn distrust_if(&mut self, is_doubtful: impl Fn(&State) -> bool) {
        for entry in self.directories.values_mut().flat_map(|listing| listing.entries.values_mut()) {
            entry.is_settled &= !is_doubtful(&entry.state);
        }
    }

    /// Records what is at `path` now. Returns the previous state, and adds to `removed` all that was beneath a
    /// directory that is gone.
    pub(crate) fn set(&mut self, path: &Path, entry: &Entry, removed: &mut Vec<(PathBuf, State)>) -> State {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return State::Absent };
        if !entry.state.is_directory() {
            self.remove_beneath(path, removed);
        }
        let old = if entry.state.is_absent() {
            self.directories.get_mut(key(parent)).and_then(|listing| listing.entries.remove(key(name)))
        } else {
            let listing = self.directories.entry(key(parent).to_owned()).or_default();
            listing.entries.insert(key(name).to_owned(), entry.clone())
        };
        self.touched_links.extend(old.iter().chain([entry]).filter_map(Entry::shared_inode));
        self.is_unsaved |= old.as_ref().map_or(!entry.state.is_absent(), |old| {
            old.state != entry.state || old.stamp != entry.stamp || entry.state.content().is_some()
        });
        old.map_or(State::Absent, |old| old.state)
    }

    fn remove_beneath(&mut self, top: &Path, removed: &mut Vec<(PathBuf, State)>) {
        let mut pending = vec![top.to_owned()];
        while let Some(directory) = pending.pop() {
            let Some(listing) = self.directories.remove(key(&directory)) else { continue };
            for (path, entry) in listing.children(&directory) {
                if entry.state.is_directory() {
                    pending.push(path.clone());
                }
                self.touched_links.extend(entry.shared_inode());
                removed.push((path, entry.state.clone()));
            }
        }
    }

    pub(crate) fn set_gap(&mut self, directory: &Path, gap: Option<Gap>) {
        self.directories.entry(key(directory).to_owned()).or_default().gap = gap;
        self.is_unsaved = true;
    }

    pub(crate) fn listings(&self) -> impl Iterator<Item = (&Path, &Listing)> {
        self.directories.iter().map(|(path, listing)| (Path::new(OsStr::from_bytes(path)), listing))
    }

    pub(crate) fn states(&self) -> impl Iterator<Item = &State> {
        self.directories.values().flat_map(|listing| listing.entries.values()).map(|entry| &entry.state)
    }

    /// Returns the paths of the entries that `is_wanted`, in no order.
    pub(crate) fn find(&self, is_wanted: impl Fn(&Entry) -> bool) -> Vec<(PathBuf, &Entry)> {
        let mut found = Vec::new();
        for (directory, listing) in self.listings() {
            let wanted = listing.entries.iter().filter(|(_, entry)| is_wanted(entry));
            found.extend(wanted.map(|(name, entry)| (directory.join(OsStr::from_bytes(name)), entry)));
        }
        found
    }
}
