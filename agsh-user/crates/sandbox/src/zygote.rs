//! The zygote: a small process that does nothing but fork workers for the enforcer.

use std::os::fd::{AsFd as _, OwnedFd};
use std::os::unix::net::UnixStream;

use agsh_base::error::{Context as _, Error, Result};
use agsh_sys::{spawn, wire};
use nix::sys::prctl;
use nix::unistd::{Pid, dup2_stdin, setsid};

/// The nursery's side. It returns in each new worker, with that worker's line, and at last with `None`.
pub fn serve(enforcer: UnixStream) -> Result<Option<UnixStream>> {
    prctl::set_name(c"agsh-zygote").context("cannot name the nursery")?;
    while let Ok(((), fds)) = wire::receive_with(&enforcer) {
        let mut fds = fds.into_iter();
        let line: OwnedFd = fds.next().ok_or_else(|| Error::new("the enforcer sent no line"))?;
        let born = spawn::fork_sibling(fds.next().as_ref().map(OwnedFd::as_fd)).context("cannot start the worker");
        let Some(born) = born.transpose() else {
            // Standard input is the line to the enforcer too, and a worker must not be able to speak on it.
            drop(enforcer);
            dup2_stdin(&line).and_then(|()| setsid()).context("cannot leave the nursery")?;
            return Ok(Some(line.into()));
        };
        wire::send(&enforcer, &born.map(Pid::as_raw).map_err(|error| error.to_string()))
            .context("cannot answer the enforcer")?;
    }
    Ok(None)
}
