//! Copies a file's extended attributes, which include its access control list (ACL).

use std::ffi::{CStr, CString};
use std::os::fd::{AsRawFd as _, BorrowedFd};

use nix::errno::Errno;

/// The kernel's size limit for a list of attribute names, and also for one value.
const MAX_BYTES: usize = 64 << 10;

/// Lists the file's attributes except `security.*`, which the owner cannot set and the kernel sets on a new file.
fn names(file: BorrowedFd<'_>) -> nix::Result<Vec<CString>> {
    let mut list = vec![0_u8; MAX_BYTES];
    // SAFETY: the kernel writes at most `list.len()` bytes to `list`.
    let len = match Errno::result(unsafe { libc::flistxattr(file.as_raw_fd(), list.as_mut_ptr().cast(), list.len()) }) {
        Err(Errno::EOPNOTSUPP) => 0,
        len => len?.cast_unsigned(),
    };
    let names = list[..len].split_inclusive(|&byte| byte == 0).filter(|name| !name.starts_with(b"security."));
    Ok(names.filter_map(|name| CStr::from_bytes_with_nul(name).ok()).map(Into::into).collect())
}

/// Replaces the attributes of `to` with those of `from`. This also removes an ACL that `to` inherited from its
/// directory. Changing an attribute is skipped if it fails with an errno in `tolerated`.
pub fn copy(from: BorrowedFd<'_>, to: BorrowedFd<'_>, tolerated: &[Errno]) -> nix::Result<()> {
    let check = |result| match Errno::result(result) {
        Err(errno) if !tolerated.contains(&errno) => Err(errno),
        _ => Ok(()),
    };
    for name in names(to)? {
        // SAFETY: `name` is NUL-terminated, and is the only pointer that is passed.
        check(unsafe { libc::fremovexattr(to.as_raw_fd(), name.as_ptr()) })?;
    }
    let mut names = names(from)?;
    // The ACL is set last, because it also sets the mode, which may then forbid setting the other attributes.
    names.sort_by_key(|name| name.to_bytes().starts_with(b"system."));
    let mut value = vec![0_u8; MAX_BYTES];
    for name in names {
        // SAFETY: `name` is NUL-terminated. `fgetxattr` writes at most `value.len()` bytes, and `fsetxattr` reads only
        // the `len` bytes that it wrote.
        unsafe {
            let len = libc::fgetxattr(from.as_raw_fd(), name.as_ptr(), value.as_mut_ptr().cast(), value.len());
            let len = Errno::result(len)?.cast_unsigned();
            check(libc::fsetxattr(to.as_raw_fd(), name.as_ptr(), value.as_ptr().cast(), len, 0))?;
        }
    }
    Ok(())
}
