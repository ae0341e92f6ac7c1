//! What is at a path at one moment.

use std::fmt;

use nix::sys::stat::{FileStat, SFlag};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::ByteArray;

const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// A SHA-256 hash. It is hex in JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest(pub [u8; 32]);

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&agsh_base::hash::to_hex(&self.0))
    }
}

impl Digest {
    pub(crate) fn parse(text: impl AsRef<[u8]>) -> Option<Self> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes).ok()?;
        Some(Self(bytes))
    }
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() { serializer.collect_str(self) } else { serializer.serialize_bytes(&self.0) }
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            return Self::parse(String::deserialize(deserializer)?).ok_or_else(|| D::Error::custom("not a hash"));
        }
        Ok(Self(ByteArray::deserialize(deserializer)?.into_array()))
    }
}

/// The content of a regular file, which the store has under `digest`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Content {
    pub digest: Digest,
    pub size: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Absent,
    File {
        mode: u32,
        content: Content,
    },
    /// git's index. `staged` is a hash of what it stages, which stays the same when `git status` rewrites the file.
    GitIndex {
        mode: u32,
        content: Content,
        staged: Box<Digest>,
    },
    /// `target` is encoded by `agsh_base::text::from_path`.
    Link {
        target: String,
    },
    Directory {
        mode: u32,
    },
    Pipe {
        mode: u32,
    },
    /// A directory that a tool can make again, such as `node_modules`. Nothing in it is kept.
    Rebuildable,
    /// Something of which the store has no copy. It was last changed at or before the time `changed`.
    NotKept {
        why: Gap,
        inode: u64,
        changed: i64,
    },
}

/// Why the store has no copy of something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Gap {
    TooLarge,
    NoRoom,
    Unreadable,
    TooManyFiles,
    Device,
}

impl fmt::Display for Gap {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::TooLarge => "over max_file_size",
            Self::NoRoom => "no room in the store",
            Self::Unreadable => "unreadable",
            Self::TooManyFiles => "too many files",
            Self::Device => "a device",
        })
    }
}

impl State {
    /// Whether the two differ in nothing that a user would call a change.
    pub fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::GitIndex { staged, .. }, Self::GitIndex { staged: other, .. }) => staged == other,
            _ => self == other,
        }
    }

    pub fn is_absent(&self) -> bool {
        matches!(self, Self::Absent)
    }

    pub fn is_directory(&self) -> bool {
        matches!(self, Self::Directory { .. })
    }

    pub fn content(&self) -> Option<Content> {
        match self {
            Self::File { content, .. } | Self::GitIndex { content, .. } => Some(*content),
            _ => None,
        }
    }
}

/// The part of a file's status that changes whenever the file does. Times are in nanoseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub inode: u64,
    pub size: u64,
    pub modified: i64,
    pub changed: i64,
    pub has_other_links: bool,
}

impl Stamp {
    /// Whether the two differ at most by a change of the file's mode or of its other links.
    pub(crate) fn has_same_content(self, other: Self) -> bool {
        (self.inode, self.size, self.modified) == (other.inode, other.size, other.modified)
    }

    /// Whether any later change to the file must give it another stamp. `now` is the kernel's coarse clock, read before
    /// the stamp was. A file that changes twice within one tick of its file system's clock keeps its times.
    pub(crate) fn is_settled_at(self, now: i64) -> bool {
        // A time without a fraction suggests a file system that counts whole seconds, or pairs of them as FAT does.
        let tick = if self.changed % NANOS_PER_SECOND == 0 { 2 * NANOS_PER_SECOND } else { 0 };
        self.changed.saturating_add(tick) < now
    }
}

/// The result of `lstat`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Status {
    pub kind: SFlag,
    pub mode: u32,
    pub stamp: Stamp,
}

impl From<FileStat> for Status {
    fn from(stat: FileStat) -> Self {
        let nanos = |seconds: i64, nanos: i64| seconds.saturating_mul(NANOS_PER_SECOND).saturating_add(nanos);
        let kind = SFlag::from_bits_truncate(stat.st_mode & SFlag::S_IFMT.bits());
        Self {
            kind,
            mode: stat.st_mode & 0o7777,
            stamp: Stamp {
                has_other_links: kind != SFlag::S_IFDIR && stat.st_nlink > 1,
                inode: stat.st_ino,
                size: stat.st_size.cast_unsigned(),
                modified: nanos(stat.st_mtime, stat.st_mtime_nsec),
                changed: nanos(stat.st_ctime, stat.st_ctime_nsec),
            },
        }
    }
}

impl Status {
    pub(crate) fn is_directory(&self) -> bool {
        self.kind == SFlag::S_IFDIR
    }

    pub(crate) fn not_kept(&self, why: Gap) -> State {
        State::NotKept { why, inode: self.stamp.inode, changed: self.stamp.changed }
    }
}

/// Stores a path as the text of `agsh_base::text::from_path`, since a name need not be UTF-8.
pub(crate) mod path_text {
    use std::path::{Path, PathBuf};

    use agsh_base::text;
    use serde::{Deserialize as _, Deserializer, Serializer};

    pub(crate) fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&text::from_path(path))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        Ok(text::to_path(&String::deserialize(deserializer)?))
    }
}

/// As [`path_text`], for a list.
pub(crate) mod path_texts {
    use std::path::PathBuf;

    use agsh_base::text;
    use serde::{Deserialize as _, Deserializer, Serializer};

    pub(crate) fn serialize<S: Serializer>(paths: &[PathBuf], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(paths.iter().map(text::from_path))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<PathBuf>, D::Error> {
        Ok(Vec::<String>::deserialize(deserializer)?.iter().map(|path| text::to_path(path)).collect())
    }
}
