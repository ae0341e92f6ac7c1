//! The jobs of the file verbs. This code makes no access decisions of its own. It attempts each operation, and the path
//! check or the kernel allows or denies it.

mod content;
mod copy;
mod diff;
pub(crate) mod edit;
mod escapes;
pub(crate) mod failure;
mod in_place;
pub(crate) mod list;
mod lock;
pub(crate) mod make_dir;
pub(crate) mod move_path;
mod open;
pub(crate) mod read;
pub(crate) mod remove;
mod replace;
pub(crate) mod search;
mod staged;
mod target;
mod traverse;
mod walk;
pub(crate) mod write;
