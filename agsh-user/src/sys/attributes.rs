//! Extended attributes, which hold a file's access control list among other things.

use std::ffi::{CStr, CString};
use std::os::fd::{AsRawFd as _, BorrowedFd};

use nix::errno::Errno;

/// The kernel's limit for a list of names, and for one value.
const MAX_BYTES: usize = 64 << 10;

/// Those that the file's owner can set. The kernel labels a new file by itself.
fn names(file: BorrowedFd<'_>) -> nix::Result<Vec<CString>> {
    let mut list = vec![0_u8; MAX_BYTES];
    // SAFETY: the call is given the size of the buffer.
    let len = match Errno::result(unsafe { libc::flistxattr(file.as_raw_fd(), list.as_mut_ptr().cast(), list.len()) }) {
        Err(Errno::EOPNOTSUPP) => 0,
        len => len?.cast_unsigned(),
    };
    let names = list[..len].split_inclusive(|&byte| byte == 0).filter(|name| !name.starts_with(b"security."));
    Ok(names.filter_map(|name| CStr::from_bytes_with_nul(name).ok()).map(Into::into).collect())
}

/// Gives `to` the attributes of `from` and no others, such as a list that it took from its directory.
pub fn copy(from: BorrowedFd<'_>, to: BorrowedFd<'_>) -> nix::Result<()> {
    for name in names(to)? {
        // SAFETY: the name ends in NUL.
        Errno::result(unsafe { libc::fremovexattr(to.as_raw_fd(), name.as_ptr()) })?;
    }
    let mut value = vec![0_u8; MAX_BYTES];
    for name in names(from)? {
        // SAFETY: the name ends in NUL, the first call is given the size of the buffer, and the second what it filled.
        unsafe {
            let len = libc::fgetxattr(from.as_raw_fd(), name.as_ptr(), value.as_mut_ptr().cast(), value.len());
            let len = Errno::result(len)?.cast_unsigned();
            Errno::result(libc::fsetxattr(to.as_raw_fd(), name.as_ptr(), value.as_ptr().cast(), len, 0))?;
        }
    }
    Ok(())
}
