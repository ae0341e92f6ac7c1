//! The input to learning: the accesses and file changes of one run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use agsh_manifest::AccessQuery;

/// The part of a run's behaviour that a manifest controls.
#[derive(Default)]
pub struct Trace {
    pub allowed: BTreeSet<AccessQuery>,
    /// The denials that a role marked as harmless.
    pub quiet: BTreeSet<AccessQuery>,
    /// The paths that the run created.
    pub created: BTreeSet<PathBuf>,
    /// The paths that the run removed or renamed away.
    pub removed: BTreeSet<PathBuf>,
    /// The source and destination of each rename.
    pub moves: Vec<(PathBuf, PathBuf)>,
    /// For each HTTP request, the rule that allowed it, as cited in its event.
    pub http_rules: BTreeMap<AccessQuery, String>,
}
