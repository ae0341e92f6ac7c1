//! The data types of a policy: patterns, addresses, rules, limits, grants and the sealed manifest that holds them.
//! Nothing here does I/O.

pub(crate) mod ceiling;
pub(crate) mod effect;
pub(crate) mod egress;
pub(crate) mod grant;
pub mod http;
pub(crate) mod layers;
pub mod limits;
pub(crate) mod lists;
pub(crate) mod loss;
pub(crate) mod model_servers;
pub(crate) mod observing;
pub(crate) mod prefilter;
pub(crate) mod programs;
pub(crate) mod remotes;
pub(crate) mod repository;
pub(crate) mod rollout;
pub(crate) mod rules;
pub(crate) mod sealed;
pub(crate) mod survey;
pub(crate) mod switches;
pub(crate) mod tool_servers;
pub mod validate;
pub mod verbs;
