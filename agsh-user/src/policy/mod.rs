//! From a manifest's text to decisions.
//!
//! [`seal()`] parses a manifest and its roles, fills in variables and follows links, as the run's
//! user. That is all the I/O there is, apart from loading the [`Host`]. The [`Sealed`] result then goes
//! two ways: [`compile()`] makes the kernel's table of it, and a [`Judge`] explains single decisions.

mod address;
pub mod agent;
mod automaton;
mod ceiling;
mod compile;
mod decision;
mod document;
mod effect;
mod error;
mod git_dir;
mod glob;
mod host;
mod judge;
mod limits;
mod links;
mod mounts;
mod pattern;
mod roles;
mod rules;
mod seal;
mod sealed;
#[cfg(test)]
mod tests;
mod validate;
pub mod verbs;

pub use address::parse_request;
pub use compile::compile;
pub use decision::{Decision, NO_RULE};
pub use document::Source;
pub use error::Error;
pub use host::Host;
pub use judge::{Access, Judge};
pub use limits::Limits;
pub use links::real_path;
pub use mounts::Mounts;
pub use rules::Kind;
pub use seal::{Request, seal};
pub use sealed::{PathRule, Sealed};
