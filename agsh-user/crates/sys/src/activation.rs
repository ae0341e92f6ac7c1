//! What a service manager passes to a service, and hears from it, by systemd's protocol.

use std::os::fd::{FromRawFd as _, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt as _;
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::{AtomicBool, Ordering};

const FIRST_FD: RawFd = 3;

/// The sockets that were passed to this process. It must be called before any descriptor is opened and kept.
pub fn inherited() -> Vec<OwnedFd> {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    let number = |name| std::env::var(name).ok()?.parse::<u32>().ok();
    let is_ours = number("LISTEN_PID") == Some(std::process::id()) && !TAKEN.swap(true, Ordering::Relaxed);
    let take = |fd| {
        // SAFETY: the call takes no memory, and fails for a descriptor that is not open.
        let is_open = unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) } == 0;
        // SAFETY: it is open, it was passed to this very process, and it is taken once.
        is_open.then(|| unsafe { OwnedFd::from_raw_fd(fd) })
    };
    (FIRST_FD..).take(number("LISTEN_FDS").filter(|_| is_ours).unwrap_or(0) as usize).map_while(take).collect()
}

/// Tells the manager, if there is one, that the services have started.
pub fn announce_ready() -> std::io::Result<()> {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match name.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
        _ => SocketAddr::from_pathname(&name),
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address?).map(drop)
}
