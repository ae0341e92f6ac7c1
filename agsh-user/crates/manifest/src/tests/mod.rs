//! Tests of the policy layer that need more than the command line shows.

mod addresses;
mod admission;
mod children;
pub(crate) mod fixtures;
mod fuzz;
mod guards;
mod oracle;
mod tables;
