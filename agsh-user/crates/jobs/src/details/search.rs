//! Arguments and results of the jobs that search a directory tree.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::details::files::Kind;

/// The part of a directory tree to search.
#[derive(Serialize, Deserialize)]
pub struct SearchScope {
    pub path: String,
    pub glob: Option<String>,
    pub exclude: Vec<String>,
    pub depth: Option<usize>,
    /// Whether to include files that git ignores.
    pub ignored: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Search {
    pub scope: SearchScope,
    pub pattern: String,
    pub literal: bool,
    pub ignore_case: bool,
    /// How many lines to include before and after each match.
    pub context: usize,
    /// Whether to return only the first match in each file.
    pub files_only: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Found<T> {
    pub items: Vec<T>,
    pub truncated: bool,
    /// The number of files and directories that could not be read.
    pub skipped: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct FoundFile {
    pub name: String,
    pub path: String,
    pub kind: Kind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct FoundLine {
    pub path: String,
    pub line: u64,
    pub text: String,
    /// Whether this is a context line near a match, instead of a matching line.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub context: bool,
}
