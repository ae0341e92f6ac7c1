//! The git settings with which agsh marks what a run has made.

/// The setting that the worker adds to each repository that a run makes.
pub const MADE_BY_A_RUN: &str = "agsh.madebyrun";

/// The key that it adds to each remote that a run adds.
pub const ADDED_BY_A_RUN: &str = "addedbyrun";

/// The setting with which it notes, in a clone, a repository that the run's caller named.
pub const NAMED_REPOSITORY: &str = "agsh.repository";
