//! Arguments and results of the jobs that read, write and list files.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::binary::Binary;

/// The part of a file to read.
#[derive(Serialize, Deserialize)]
pub struct ReadRange {
    pub offset: u64,
    /// The first line to read. 1 is the line at `offset`, and -1 is the file's last line. 0 is the same as 1.
    pub line: i64,
    /// The most lines to read.
    pub lines: Option<usize>,
    pub max_bytes: u64,
    pub base64: bool,
    /// Whether to report [`FileRead::first_line`].
    #[serde(default)]
    pub count_lines: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct FileRead {
    pub content: String,
    /// Set if the file is binary or was requested in base64.
    pub binary: Option<Binary>,
    pub size: u64,
    pub truncated: bool,
    /// Where the next read should start. `None` at the end of the file.
    pub next_offset: Option<u64>,
    /// The number of the line in which the content starts, if it was asked for.
    #[serde(default)]
    pub first_line: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct FileWritten {
    pub created: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub entries: Vec<(String, Kind)>,
    pub truncated: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    File,
    Directory,
    Symlink,
    Other,
}

#[derive(Serialize, Deserialize)]
pub struct FileMetadata {
    pub kind: Kind,
    pub size: u64,
    pub mode: u32,
    pub modified_unix_seconds: i64,
    pub created_unix_seconds: Option<i64>,
    /// The target, if the file is a symlink.
    pub link: Option<String>,
    /// The media type and hash, if the file is a regular file.
    pub content: Option<Binary>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    pub old: String,
    pub new: String,
    #[serde(default)]
    pub all: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Edited {
    pub diff: String,
    pub replacements: usize,
}
