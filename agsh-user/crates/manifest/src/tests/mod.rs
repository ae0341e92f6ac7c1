//! Tests of sealing, compiling and evaluating manifests that need more access than the command line gives.

mod addresses;
mod admission;
mod children;
pub(crate) mod fixtures;
mod fuzz;
mod guards;
mod oracle;
mod tables;
