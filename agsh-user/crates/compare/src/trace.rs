//! The input to learning: the accesses and file changes of one run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use agsh_manifest::AccessQuery;

/// What a run did, as far as a manifest has a say in it.
#[derive(Default)]
pub struct Trace {
    pub allowed: BTreeSet<AccessQuery>,
    /// The denials that a role marked as harmless.
    pub quiet: BTreeSet<AccessQuery>,
    /// The names that it made, and those that it removed or moved away.
    pub created: BTreeSet<PathBuf>,
    pub removed: BTreeSet<PathBuf>,
    /// From where to where.
    pub moves: Vec<(PathBuf, PathBuf)>,
    /// The rule that let each request pass, as its event cites it.
    pub http_rules: BTreeMap<AccessQuery, String>,
}
