//! Checks that one policy allows no more than another: a child against its parent, or a manifest against the ceiling.

pub(crate) mod ceiling;
pub(crate) mod children;
pub(crate) mod manifest;
pub(crate) mod network;
pub(crate) mod search;

pub use crate::subset::children::{above_parent_error, grant_expiry, is_built_in_grant, without_trust_grant};
pub use crate::subset::manifest::{cite_verb, find_counterexample};
