//! Arguments and results of the jobs that search a directory tree.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::details::files::Kind;

/// Which part of a tree to look at.
#[derive(Serialize, Deserialize)]
pub struct Scope {
    pub path: String,
    pub glob: Option<String>,
    pub exclude: Vec<String>,
    pub depth: Option<usize>,
    /// Also what git ignores.
    pub ignored: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Search {
    pub scope: Scope,
    pub pattern: String,
    pub literal: bool,
    pub ignore_case: bool,
    pub context: usize,
    /// Only the first match in each file.
    pub files_only: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Found<T> {
    pub items: Vec<T>,
    pub truncated: bool,
    /// Files and directories that could not be read.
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

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct FoundLine {
    pub path: String,
    pub line: u64,
    pub text: String,
    /// It is near a match, and none itself.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub context: bool,
}
