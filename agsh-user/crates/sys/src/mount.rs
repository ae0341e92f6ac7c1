//! The newer calls for mounts, which nix lacks.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd as _, OwnedFd};

use nix::errno::Errno;

use crate::fd;

const OPEN_TREE_CLONE: libc::c_int = 1;
const MOVE_MOUNT_F_EMPTY_PATH: libc::c_int = 4;
const MOVE_MOUNT_T_EMPTY_PATH: libc::c_int = 0x40;
const WHOLE_TREE: libc::c_int = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;

/// A bind mount of `source` and of the mounts beneath it, which is not yet attached anywhere.
pub fn copy(source: &impl AsFd) -> nix::Result<OwnedFd> {
    let flags = OPEN_TREE_CLONE | libc::O_CLOEXEC | WHOLE_TREE;
    // SAFETY: the name is a C string, and the call returns a new descriptor.
    unsafe { fd::owned(libc::syscall(libc::SYS_open_tree, source.as_fd().as_raw_fd(), c"".as_ptr(), flags)) }
}

/// Sets `MOUNT_ATTR_*` flags on the mount whose root is `tree`, and on the mounts beneath it.
pub fn restrict(tree: &impl AsFd, flags: u64) -> nix::Result<()> {
    let change = libc::mount_attr { attr_set: flags, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let tree = tree.as_fd().as_raw_fd();
    // SAFETY: the name is a C string, and the call reads a structure of the given size.
    let result = unsafe {
        libc::syscall(libc::SYS_mount_setattr, tree, c"".as_ptr(), WHOLE_TREE, &raw const change, size_of_val(&change))
    };
    Errno::result(result).map(drop)
}

/// Attaches a [`copy`] on `target`, which may be a link.
pub fn attach(tree: &OwnedFd, target: &impl AsFd) -> nix::Result<()> {
    let flags = MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH;
    let target = target.as_fd().as_raw_fd();
    // SAFETY: the names are C strings.
    let result =
        unsafe { libc::syscall(libc::SYS_move_mount, tree.as_raw_fd(), c"".as_ptr(), target, c"".as_ptr(), flags) };
    Errno::result(result).map(drop)
}

/// Mounts the file `source` on `target`. Unlike `mount`, it covers a link and not what the link leads to.
pub fn cover(source: &CStr, target: &CStr) -> nix::Result<()> {
    // SAFETY: the names are C strings, and the first call returns a new descriptor.
    unsafe {
        let flags = OPEN_TREE_CLONE | libc::O_CLOEXEC;
        let tree = fd::owned(libc::syscall(libc::SYS_open_tree, libc::AT_FDCWD, source.as_ptr(), flags))?;
        let (from, to) = (tree.as_raw_fd(), libc::AT_FDCWD);
        Errno::result(libc::syscall(
            libc::SYS_move_mount,
            from,
            c"".as_ptr(),
            to,
            target.as_ptr(),
            MOVE_MOUNT_F_EMPTY_PATH,
        ))
        .map(drop)
    }
}
