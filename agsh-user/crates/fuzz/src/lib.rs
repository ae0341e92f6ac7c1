//! Runs the fuzz targets. Each target is a unit test in a module named `fuzz`, in the crate of the parser that it
//! tests.
//!
//! Under `cargo test`, a target gets its seeds and a fixed series of mutations of them. `cargo xtask fuzz` builds the
//! same tests with `--cfg fuzzing`, and libFuzzer then generates the inputs.
#![forbid(unsafe_code)]

mod driver;
mod target;

pub use crate::driver::run;
pub use crate::target::{assert_printable, lines};
