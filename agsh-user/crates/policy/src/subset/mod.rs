//! Checks that one policy allows no more than another: a child against its parent, or a manifest against the ceiling.

pub(crate) mod ceiling;
pub(crate) mod children;
pub(crate) mod manifest;
pub(crate) mod network;
pub(crate) mod search;

pub use crate::subset::children::{declared, is_agshs_own_grant, lasts, refusal};
pub use crate::subset::manifest::{cite_verb, find_counterexample};
