//! The fd-based mount API (`open_tree`, `move_mount` and `mount_setattr`), which nix lacks.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd as _, OwnedFd};

use nix::errno::Errno;

use crate::fd;

const OPEN_TREE_CLONE: libc::c_int = 1;
const MOVE_MOUNT_F_EMPTY_PATH: libc::c_int = 4;
const MOVE_MOUNT_T_EMPTY_PATH: libc::c_int = 0x40;
const WHOLE_TREE: libc::c_int = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;

/// Creates a detached, recursive bind mount of `source`.
pub fn copy(source: &impl AsFd) -> nix::Result<OwnedFd> {
    let flags = OPEN_TREE_CLONE | libc::O_CLOEXEC | WHOLE_TREE;
    // SAFETY: the path is a NUL-terminated literal, and on success `open_tree` returns a new fd that nothing else owns.
    unsafe { fd::owned(libc::syscall(libc::SYS_open_tree, source.as_fd().as_raw_fd(), c"".as_ptr(), flags)) }
}

/// Sets `MOUNT_ATTR_*` flags on the mount whose root is `tree`, and on the mounts beneath it.
pub fn restrict(tree: &impl AsFd, flags: u64) -> nix::Result<()> {
    let change = libc::mount_attr { attr_set: flags, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let tree = tree.as_fd().as_raw_fd();
    // SAFETY: the path is a NUL-terminated literal, and the size that is passed is that of `change`, which is only
    // read.
    let result = unsafe {
        libc::syscall(libc::SYS_mount_setattr, tree, c"".as_ptr(), WHOLE_TREE, &raw const change, size_of_val(&change))
    };
    Errno::result(result).map(drop)
}

/// Attaches a mount from [`copy`] on `target`, which may be a symbolic link.
pub fn attach(tree: &OwnedFd, target: &impl AsFd) -> nix::Result<()> {
    let flags = MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH;
    let target = target.as_fd().as_raw_fd();
    // SAFETY: the only pointers are two NUL-terminated literals.
    let result =
        unsafe { libc::syscall(libc::SYS_move_mount, tree.as_raw_fd(), c"".as_ptr(), target, c"".as_ptr(), flags) };
    Errno::result(result).map(drop)
}

/// Bind-mounts the file `source` on `target`. Unlike `mount(2)`, it follows no symbolic link at either.
pub fn cover(source: &CStr, target: &CStr) -> nix::Result<()> {
    // SAFETY: all paths are NUL-terminated, and on success `open_tree` returns a new fd that nothing else owns.
    unsafe {
        let flags = OPEN_TREE_CLONE | libc::O_CLOEXEC | libc::AT_SYMLINK_NOFOLLOW;
        let tree = fd::owned(libc::syscall(libc::SYS_open_tree, libc::AT_FDCWD, source.as_ptr(), flags))?;
        let from = tree.as_raw_fd();
        let flags = MOVE_MOUNT_F_EMPTY_PATH;
        let result = libc::syscall(libc::SYS_move_mount, from, c"".as_ptr(), libc::AT_FDCWD, target.as_ptr(), flags);
        Errno::result(result).map(drop)
    }
}
