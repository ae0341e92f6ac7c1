//! The parts of a policy that depend on this host's symbolic links.

pub mod linked;
pub mod links;
pub(crate) mod rights_request;
