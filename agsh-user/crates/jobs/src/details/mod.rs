//! The arguments and results of the worker's jobs on files, programs and sockets.
//!
//! Doc comments on the types that derive `JsonSchema` do not reach a model, since `agsh-verbs` strips descriptions from
//! its schemas.

mod files;
mod processes;
mod search;
mod sockets;
mod temporary;

pub use crate::details::files::{Edit, Edited, FileMetadata, FileRead, FileWritten, Kind, Listing, ReadRange};
pub use crate::details::processes::{Exec, ExecResult, FollowRequest, JobOutput, JobState, Program};
pub use crate::details::search::{Found, FoundFile, FoundLine, Search, SearchScope};
pub use crate::details::sockets::{Destination, SocketHolder, SocketJob};
pub use crate::details::temporary::{is_temporary_name, temporary_name};
