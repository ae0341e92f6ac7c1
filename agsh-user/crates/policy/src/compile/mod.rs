//! Compiles a sealed manifest and a run's mounts into the table that the BPF programs read.

pub(crate) mod automaton;
pub(crate) mod cache;
pub(crate) mod guard_split;
pub(crate) mod layers;
pub(crate) mod mounts;
pub(crate) mod table;

pub use crate::compile::table::compile;
