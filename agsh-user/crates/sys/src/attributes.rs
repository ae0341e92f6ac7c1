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

/// Gives `to` the attributes of `from` and no others, such as a list that it took from its directory. One that `to`
/// refuses with an error in `tolerated` is left out.
pub fn copy(from: BorrowedFd<'_>, to: BorrowedFd<'_>, tolerated: &[Errno]) -> nix::Result<()> {
    let check = |result| match Errno::result(result) {
        Err(errno) if !tolerated.contains(&errno) => Err(errno),
        _ => Ok(()),
    };
    for name in names(to)? {
        // SAFETY: the name ends in NUL.
        check(unsafe { libc::fremovexattr(to.as_raw_fd(), name.as_ptr()) })?;
    }
    let mut names = names(from)?;
    // An access control list sets the mode too, which may then forbid setting the others.
    names.sort_by_key(|name| name.to_bytes().starts_with(b"system."));
    let mut value = vec![0_u8; MAX_BYTES];
    for name in names {
        // SAFETY: the name ends in NUL, the first call is given the size of the buffer, and the second what it filled.
        unsafe {
            let len = libc::fgetxattr(from.as_raw_fd(), name.as_ptr(), value.as_mut_ptr().cast(), value.len());
            let len = Errno::result(len)?.cast_unsigned();
            check(libc::fsetxattr(to.as_raw_fd(), name.as_ptr(), value.as_ptr().cast(), len, 0))?;
        }
    }
    Ok(())
}
