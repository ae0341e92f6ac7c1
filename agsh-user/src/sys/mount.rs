//! The one mount that nix cannot make.

use std::ffi::CStr;
use std::os::fd::AsRawFd as _;

use nix::errno::Errno;

/// Mounts the file `source` on `target`. Unlike `mount`, it covers a link and not what the link leads to.
pub fn cover(source: &CStr, target: &CStr) -> nix::Result<()> {
    const OPEN_TREE_CLONE: libc::c_int = 1;
    const MOVE_MOUNT_F_EMPTY_PATH: libc::c_int = 4;
    // SAFETY: the names are C strings, and the first call returns a new descriptor.
    unsafe {
        let flags = OPEN_TREE_CLONE | libc::O_CLOEXEC;
        let tree = super::owned(libc::syscall(libc::SYS_open_tree, libc::AT_FDCWD, source.as_ptr(), flags))?;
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
