//! Starts another copy of agsh for a job of its own.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::AsFd as _;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use super::kernel::cgroup::Cgroup;
use crate::error::{Doing as _, Error, Result};
use crate::sys::spawn::{Place, Spawn};

/// How long a helper may take over one step. Only a hung file system takes anything like it.
const STEP_TIMEOUT: Duration = Duration::from_mins(1);

/// A child that runs `agsh internal JOB`.
pub struct Helper {
    pub pid: Pid,
    /// Its standard input.
    pub line: UnixStream,
}

/// The enforcer's end of a line to a helper, and the helper's.
pub fn line() -> Result<(UnixStream, UnixStream)> {
    let (line, far_end) = UnixStream::pair().doing("create a socket pair")?;
    line.set_read_timeout(Some(STEP_TIMEOUT)).doing("set a timeout")?;
    Ok((line, far_end))
}

/// With a cgroup, the helper is born in it, as the first process of new namespaces. It is a fresh
/// program either way, so it has none of the enforcer's memory, descriptors or environment.
pub fn start(job: &str, cgroup: Option<&Cgroup>) -> Result<Helper> {
    let (line, far_end) = line()?;
    let null = File::options().write(true).open("/dev/null").doing("open /dev/null")?;
    let directory = cgroup.map(Cgroup::directory).transpose()?;
    let child = Spawn {
        // This very program, even if an upgrade has replaced the file.
        program: c"/proc/self/exe",
        argv: &[c"agsh".into(), c"internal".into(), CString::new(job).doing("name the job")?],
        // With more arenas, malloc reads files in /proc and /sys, which the manifest may deny.
        env: &[c"GLIBC_TUNABLES=glibc.malloc.arena_max=1".into()],
        stdio: [far_end.as_fd(), null.as_fd(), null.as_fd()],
        cwd: c"/",
        place: directory.as_ref().map_or(Place::Session, |directory| Place::Cage(directory.as_fd())),
    }
    .start()
    .doing(format_args!("start the {job}"))?;
    let helper = Helper { pid: child.pid, line };
    match child.started() {
        Ok(()) => Ok(helper),
        Err(failure) => {
            helper.discard();
            Err(Error(format!("cannot start the {job}: {failure:?}")))
        }
    }
}

impl Helper {
    pub fn discard(self) {
        let _ = kill(self.pid, Signal::SIGKILL);
        let _ = waitpid(self.pid, None);
    }
}
