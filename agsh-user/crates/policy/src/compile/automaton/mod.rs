//! The three stages that turn path rules into a minimal automaton.
//!
//! 1. [`nfa`] combines all patterns, and [`dfa`] determinizes them lazily. Both match paths as the run sees them.
//! 2. [`project`] runs the DFA once for each mount. The result matches paths within a file system.
//! 3. [`minimize`] merges the states that no path distinguishes.

pub(crate) mod dense;
pub(crate) mod dfa;
pub(crate) mod fast_map;
pub(crate) mod minimize;
pub(crate) mod nfa;
pub(crate) mod project;
pub(crate) mod state_id;
