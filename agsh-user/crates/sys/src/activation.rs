//! systemd's protocols for socket activation and for readiness notification.

use std::os::fd::{FromRawFd as _, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt as _;
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::{AtomicBool, Ordering};

const FIRST_FD: RawFd = 3;

/// Takes ownership of the sockets that systemd passed to this process. Later calls return none. This must be called
/// before the process opens any fd that it keeps, since that fd could be mistaken for a passed one.
pub fn inherited() -> Vec<OwnedFd> {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    let number = |name| std::env::var(name).ok()?.parse::<u32>().ok();
    let is_ours = number("LISTEN_PID") == Some(std::process::id()) && !TAKEN.swap(true, Ordering::Relaxed);
    if !is_ours {
        return Vec::new();
    }
    let take = |fd| {
        // SAFETY: `F_SETFD` takes no pointer, and only fails if `fd` is not open.
        let is_open = unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) } == 0;
        // SAFETY: `fd` is open, `LISTEN_PID` shows that it was passed to this process, and `TAKEN` ensures that it gets
        // only one owner.
        is_open.then(|| unsafe { OwnedFd::from_raw_fd(fd) })
    };
    let count = number("LISTEN_FDS").unwrap_or(0);
    (FIRST_FD..).take(count as usize).map_while(take).collect()
}

/// Notifies systemd that the services have started. It does nothing if `NOTIFY_SOCKET` is not set.
pub fn notify_ready() -> std::io::Result<()> {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match name.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
        _ => SocketAddr::from_pathname(&name),
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address?).map(drop)
}
