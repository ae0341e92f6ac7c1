//! The zygote: a small process that does nothing but fork workers for the enforcer.

use std::os::fd::{AsFd as _, OwnedFd};
use std::os::unix::net::UnixStream;

use agsh_base::error::{Context as _, Error, Result};
use agsh_sys::{spawn, wire};
use nix::sys::prctl;
use nix::unistd::{dup2_stdin, setsid};

/// Forks a worker for each request of the enforcer, and replies with the worker's pid. A request carries the worker's
/// socket, and then, in the bpf tier, the directory of the run's cgroup.
///
/// In each new worker this returns that worker's socket to the enforcer. In the zygote it returns `None`, once the
/// enforcer has closed its end.
pub fn serve(enforcer: UnixStream) -> Result<Option<UnixStream>> {
    prctl::set_name(c"agsh-zygote").context("cannot name the zygote")?;
    while let Ok(((), fds)) = wire::receive_with(&enforcer) {
        let mut fds = fds.into_iter();
        let socket = fds.next().ok_or_else(|| Error::new("the enforcer sent no socket"))?;
        let cgroup = fds.next();
        let forked = spawn::fork_sibling(cgroup.as_ref().map(OwnedFd::as_fd)).context("cannot start the worker");
        drop(cgroup);
        let reply = match forked {
            Ok(Some(worker)) => Ok(worker.as_raw()),
            Err(error) => Err(error.to_string()),
            Ok(None) => {
                // This is the worker. It must not keep the zygote's socket, of which standard input is a second copy.
                drop(enforcer);
                dup2_stdin(&socket).and_then(|()| setsid()).context("cannot detach the worker from the zygote")?;
                return Ok(Some(socket.into()));
            }
        };
        wire::send(&enforcer, &reply).context("cannot answer the enforcer")?;
    }
    Ok(None)
}
