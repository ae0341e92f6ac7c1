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

/// How long a helper may take over one step. Only a hung file system takes anything like it.
const STEP_TIMEOUT: Duration = Duration::from_mins(1);

/// A child process, and the socket on which it takes its instructions.
pub struct Helper {
    pub pid: Pid,
    /// Its standard input.
    pub line: UnixStream,
}

/// The enforcer's end of a line to a helper, and the helper's.
pub fn line() -> Result<(UnixStream, UnixStream)> {
    let (line, far_end) = UnixStream::pair().context("cannot create a socket pair")?;
    line.set_read_timeout(Some(STEP_TIMEOUT)).context("cannot set a timeout")?;
    line.set_write_timeout(Some(STEP_TIMEOUT)).context("cannot set a timeout")?;
    Ok((line, far_end))
}

/// Executes the file at `program`, which is `binary`. With a cgroup's directory, the helper is born in it, as the first process of new namespaces. It is a fresh
/// program either way, so it has none of the enforcer's memory, descriptors or environment.
pub fn start(program: &str, binary: Binary, arguments: &[String], cgroup: Option<BorrowedFd<'_>>) -> Result<Helper> {
    let (line, far_end) = line()?;
    let null = File::options().write(true).open("/dev/null").context("cannot open /dev/null")?;
    let words = [binary.name()].into_iter().chain(arguments.iter().map(String::as_str));
    let child = Spawn {
        program: &CString::new(program).context("cannot name the helper")?,
        argv: &words.map(CString::new).collect::<Result<Vec<_>, _>>().context("cannot name the helper")?,
        // With more arenas, malloc reads files in /proc and /sys, which the manifest may deny.
        env: &[c"GLIBC_TUNABLES=glibc.malloc.arena_max=1".into()],
        stdio: [far_end.as_fd(), null.as_fd(), null.as_fd()],
        cwd: c"/",
        place: cgroup.map_or(Place::Session, Place::Sandbox),
    }
    .start()
    .context(format_args!("cannot start {binary}"))?;
    let helper = Helper { pid: child.pid, line };
    match child.started() {
        Ok(()) => Ok(helper),
        Err(NotStarted::Prepare(errno) | NotStarted::Directory(errno) | NotStarted::Exec(errno)) => {
            helper.discard();
            Err(Error::with_cause(format_args!("cannot start {binary}"), errno))
        }
    }
}

impl Helper {
    pub fn discard(self) {
        let _ = kill(self.pid, Signal::SIGKILL);
        let _ = waitpid(self.pid, None);
    }
}

/// The helper's end of its socket, which is its standard input.
pub fn socket_to_parent() -> Result<UnixStream> {
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().context("cannot take standard input")?);
    if socket.peer_addr().is_err() {
        return Err(Error::new("agsh's services start this program themselves; start them with `agsh daemon`"));
    }
    Ok(socket)
}
