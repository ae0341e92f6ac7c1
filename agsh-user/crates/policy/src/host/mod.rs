//! The parts of a policy that depend on this host: its floor and ceiling, its symbolic links and agsh's listeners.

mod ceiling;
pub mod files;
pub mod linked;
pub mod links;
pub(crate) mod listeners;
pub(crate) mod policy;
pub(crate) mod rights_request;

pub use crate::model::rules::denies_at_least;
