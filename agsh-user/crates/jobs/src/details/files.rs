//! Arguments and results of the jobs that read, write and list files.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::binary::Binary;

#[derive(Serialize, Deserialize)]
pub struct Part {
    pub offset: u64,
    /// Counts from 1 at the offset, or from -1 at the end. 0 is the same as 1.
    pub line: i64,
    pub lines: Option<usize>,
    pub max_bytes: u64,
    pub base64: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct FileRead {
    pub content: String,
    /// Set unless the content is the file's own text.
    pub binary: Option<Binary>,
    pub size: u64,
    pub truncated: bool,
    pub next_offset: Option<u64>,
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
pub struct FileFacts {
    pub kind: Kind,
    pub size: u64,
    pub mode: u32,
    pub modified_unix_seconds: i64,
    pub created_unix_seconds: Option<i64>,
    pub link: Option<String>,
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
