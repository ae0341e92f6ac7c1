//! Starts one of agsh's binaries as a helper process.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsFd as _, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use agsh_base::binary::Binary;
use agsh_base::error::{Context as _, Error, Result};
use agsh_sys::spawn::{NotStarted, Place, Spawn};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

/// How long one read from a helper, or one write to it, may block. A working helper comes near it only on a hung file
/// system. Writes need the timeout too, because a helper that has become a user can be stopped by that user.
const STEP_TIMEOUT: Duration = Duration::from_mins(1);

/// A child process, and the socket on which it receives its instructions.
pub struct Helper {
    pub pid: Pid,
    /// The parent's end of the socket pair. The other end is the helper's standard input.
    pub socket: UnixStream,
}

/// Creates the socket pair for a helper. Returns the parent's end, which has timeouts, and then the helper's end.
pub fn socket_pair() -> Result<(UnixStream, UnixStream)> {
    let (socket, helpers_end) = UnixStream::pair().context("cannot create a socket pair")?;
    socket.set_read_timeout(Some(STEP_TIMEOUT)).context("cannot set a timeout")?;
    socket.set_write_timeout(Some(STEP_TIMEOUT)).context("cannot set a timeout")?;
    Ok((socket, helpers_end))
}

/// Executes `program`, which must be a path to `binary`.
///
/// If `cgroup` is a cgroup's directory, the helper is created in that cgroup, as the first process of new mount, PID
/// and IPC namespaces. Either way it has none of the parent's memory, descriptors or environment.
pub fn start(program: &str, binary: Binary, arguments: &[String], cgroup: Option<BorrowedFd<'_>>) -> Result<Helper> {
    let (socket, helpers_end) = socket_pair()?;
    let null = File::options().write(true).open("/dev/null").context("cannot open /dev/null")?;
    let words = [binary.name()].into_iter().chain(arguments.iter().map(String::as_str));
    let argv = words.map(CString::new).collect::<Result<Vec<_>, _>>().context("cannot name the helper")?;
    let child = Spawn {
        program: &CString::new(program).context("cannot name the helper")?,
        argv: &argv,
        // To size further arenas, malloc would read files in /proc and /sys, which a run's manifest may deny.
        env: &[c"GLIBC_TUNABLES=glibc.malloc.arena_max=1".into()],
        stdio: [helpers_end.as_fd(), null.as_fd(), null.as_fd()],
        cwd: c"/",
        place: cgroup.map_or(Place::Session, Place::Sandbox),
    }
    .start()
    .context(format_args!("cannot start {binary}"))?;
    let helper = Helper { pid: child.pid, socket };
    match child.started() {
        Ok(()) => Ok(helper),
        Err(NotStarted::Prepare(errno) | NotStarted::Directory(errno) | NotStarted::Exec(errno)) => {
            helper.discard();
            Err(Error::with_cause(format_args!("cannot start {binary}"), errno))
        }
    }
}

impl Helper {
    /// Kills the helper and reaps it.
    pub fn discard(self) {
        let _ = kill(self.pid, Signal::SIGKILL);
        let _ = waitpid(self.pid, None);
    }
}

/// Returns a helper's socket to its parent, which is its standard input. Fails if that is not a connected Unix socket,
/// as when someone starts the program by hand.
pub fn socket_to_parent() -> Result<UnixStream> {
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().context("cannot take standard input")?);
    if socket.peer_addr().is_err() {
        return Err(Error::new("agsh's services start this program themselves; start them with `agsh daemon`"));
    }
    Ok(socket)
}
