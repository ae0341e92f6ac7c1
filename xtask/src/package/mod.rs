//! `cargo xtask package`: a .deb, an .rpm and a tarball for each processor. All have the same files.

mod formats;
mod task;
mod tree;

pub use self::formats::names;
pub use self::task::{Args, DIRECTORY, build, run};
