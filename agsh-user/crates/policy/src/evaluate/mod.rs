//! Decides whether a sealed manifest allows one operation, and explains the decision by citing the rule.

pub(crate) mod advice;
pub mod decision;
pub mod evaluator;
pub(crate) mod hits;
pub(crate) mod losses;
pub mod network;
pub(crate) mod recheck;
pub(crate) mod requests;
