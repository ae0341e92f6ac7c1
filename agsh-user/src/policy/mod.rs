//! From a manifest's text to decisions.
//!
//! [`seal()`] parses a manifest and its roles, fills in variables and follows links, as the run's
//! user. That is all the I/O there is, apart from loading the [`Host`]. The [`Sealed`] result then goes
//! two ways: [`compile()`] makes the kernel's table of it, and a [`Judge`] explains single decisions.

mod address;
mod advice;
pub mod agent;
mod automaton;
mod ceiling;
mod child;
mod compile;
mod decision;
mod document;
mod effect;
mod egress;
mod engine;
mod error;
mod glob;
mod grant;
mod guards;
mod host;
mod http;
mod judge;
pub mod learn;
mod limits;
mod linked;
mod links;
mod listeners;
mod lists;
mod memo;
mod model;
mod mounts;
mod names;
mod network;
mod pattern;
mod ports;
mod recall;
mod redacted;
mod remotes;
mod roles;
mod rules;
mod seal;
mod sealed;
mod search;
mod sieve;
mod source;
mod tables;
mod target;
#[cfg(test)]
mod tests;
mod validate;
pub mod verbs;
mod want;
mod within;
mod witnesses;

pub use address::{network_contains, parse_destination, parse_request};
pub use child::{fit, fit_without_denies, lasts};
pub use compile::{Compiled, Ingredients, compile};
pub use decision::{Decision, NO_RULE};
pub use egress::{EgressSettings, MAX_ADMIT_SECONDS};
pub use error::{Error, suggest};
pub use grant::{Grant, Wish};
pub use guards::{StandIn, hide_if_secret, renew_guards, without_credentials};
pub use host::Host;
pub use http::{HttpRule, check_secret_name, parse_method, placeholder};
pub use judge::{Access, Judge};
pub use limits::{Limits, parse_duration, parse_size};
pub use links::real_path;
pub use memo::Memo;
pub use model::{Model, Server};
pub use mounts::{Mounts, STAND_IN_SOURCE};
pub use names::HostName;
pub use network::is_public;
pub use ports::Ports;
pub use rules::Kind;
pub use seal::{Request, seal, seal_within};
pub use sealed::{PathRule, Recording, Sealed};
pub use source::Source;
pub use target::{Endpoint, Origin, Target};
pub use want::Want;
