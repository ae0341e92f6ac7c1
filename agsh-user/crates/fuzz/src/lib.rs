//! Drives the fuzz targets. Each is a unit test in a module named `fuzz`, beside its parser.
//!
//! In `cargo test` a target gets a fixed series of damaged seeds. `cargo xtask fuzz` builds the same tests with
//! `--cfg fuzzing`, and libFuzzer then chooses the inputs.
#![forbid(unsafe_code)]

mod driver;
mod target;

pub use crate::driver::run;
pub use crate::target::{assert_printable, lines};
