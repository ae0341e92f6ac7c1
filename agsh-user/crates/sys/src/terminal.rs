//! Terminal ioctls.

use std::os::fd::{AsRawFd as _, BorrowedFd};

use nix::errno::Errno;

/// Copies the window size of the terminal `from` to the terminal `to`.
pub fn copy_size(from: BorrowedFd<'_>, to: BorrowedFd<'_>) -> nix::Result<()> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: each ioctl accesses exactly one `winsize`, which is the type of `size`.
    unsafe {
        Errno::result(libc::ioctl(from.as_raw_fd(), libc::TIOCGWINSZ, &raw mut size))?;
        Errno::result(libc::ioctl(to.as_raw_fd(), libc::TIOCSWINSZ, &raw const size)).map(drop)
    }
}

/// Returns the rows and columns of `terminal`. Both are 0 if nobody has set them.
pub fn size(terminal: BorrowedFd<'_>) -> nix::Result<(u16, u16)> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the ioctl writes exactly one `winsize`, which is the type of `size`.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCGWINSZ, &raw mut size) })?;
    Ok((size.ws_row, size.ws_col))
}

/// Makes `terminal` the controlling terminal of the session that this process leads.
pub fn take_control(terminal: BorrowedFd<'_>) -> nix::Result<()> {
    // SAFETY: `TIOCSCTTY` takes an integer, so no memory is accessed.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSCTTY, 0) }).map(drop)
}
