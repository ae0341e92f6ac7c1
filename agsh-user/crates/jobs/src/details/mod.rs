//! The details of the worker's jobs on files, programs and sockets, and their results.

mod files;
mod processes;
mod search;
mod sockets;
mod temporary;

pub use crate::details::files::{Edit, Edited, FileFacts, FileRead, FileWritten, Kind, Listing, Part};
pub use crate::details::processes::{Exec, Finished, Follow, JobOutput, JobState, Program};
pub use crate::details::search::{Found, FoundFile, FoundLine, Scope, Search};
pub use crate::details::sockets::{Destination, SocketJob};
pub use crate::details::temporary::{is_temporary_name, temporary_name};
