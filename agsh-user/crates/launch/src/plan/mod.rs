//! Plans: the tasks of a file, run as child runs in a fixed order that no model decides.
//!
//! The caller reads and checks the plan. The scheduler then executes it inside a run that has the plan's own manifest.
//! Each task is therefore an ordinary child: it is confined to that manifest, spends its budget, and ends with it.

mod child;
pub(crate) mod definition;
pub(crate) mod file;
pub(crate) mod policy;
mod runner;
pub mod scheduler;
mod summary;
