//! Accessors for kernel objects. [`primitives`] says how kernel memory can be read.

mod files;
mod ordering;
mod primitives;
mod sockets;
mod tasks;
mod unknown;

pub use self::files::{Dentry, File, Inode};
pub use self::ordering::Barrier;
pub(crate) use self::primitives::layout;
pub use self::primitives::{LAYOUT, Loop, argument, argument_is_null, load, opaque, peek};
pub use self::sockets::{Sock, peek_v4, peek_v6};
pub use self::tasks::{Process, Task};
pub use self::unknown::{forget, unknown_zero};
