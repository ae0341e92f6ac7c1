//! The git config settings with which agsh marks what a run has created.

/// The setting that the worker adds to each repository that a run creates.
pub const MADE_BY_A_RUN: &str = "agsh.madebyrun";

/// The key that the worker adds to each remote that a run adds.
pub const ADDED_BY_A_RUN: &str = "addedbyrun";

/// The setting in which the worker records, in a new clone, the address of a repository that the run's caller named.
pub const NAMED_REPOSITORY: &str = "agsh.repository";
