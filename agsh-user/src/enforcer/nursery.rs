//! Starts workers, by forking a small process that does nothing else.
//!
//! Executing agsh for each run would take a quarter of a start, and a private copy of the program's relocated data.
//! The nursery is a fresh program with one thread, and sees nothing of any run, so a worker has none of the
//! enforcer's memory and none of another user's manifest.

use std::os::fd::{AsFd as _, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use nix::sys::prctl;
use nix::unistd::{Pid, dup2_stdin, setsid};

use super::kernel::cgroup::Cgroup;
use super::process::{self, Helper};
use crate::error::{Doing as _, Error, Result, lock};
use crate::{sys, wire};

/// The enforcer's side. The process is started when it is first needed, and exits when its line closes.
#[derive(Default)]
pub struct Nursery(Mutex<Option<Helper>>);

impl Nursery {
    /// The worker is this process's child. With a cgroup it is born in it, as the first process of new namespaces.
    pub fn start_worker(&self, cgroup: Option<&Cgroup>) -> Result<Helper> {
        let directory = cgroup.map(Cgroup::directory).transpose()?;
        let ask = |nursery: &Helper| {
            let (line, far_end) = process::line()?;
            let fds: Vec<_> = [far_end.as_fd()].into_iter().chain(directory.as_ref().map(|it| it.as_fd())).collect();
            let born = wire::send_with(&nursery.line, &(), &fds)
                .and_then(|()| wire::receive::<Result<i32, String>>(&nursery.line))
                .doing("have a worker started")?;
            Ok(born.map(|pid| Helper { pid: Pid::from_raw(pid), line }).map_err(Error))
        };
        let mut nursery = lock(&self.0);
        if let Some(Ok(worker)) = nursery.as_ref().map(ask) {
            return worker;
        }
        nursery.take().into_iter().for_each(Helper::discard);
        ask(nursery.insert(process::start("worker", None)?)).flatten()
    }
}

/// The nursery's side. It returns in each new worker, with that worker's line, and at last with `None`.
pub fn serve(enforcer: UnixStream) -> Result<Option<UnixStream>> {
    prctl::set_name(c"agsh-nursery").doing("name the nursery")?;
    sys::memory::release_code();
    while let Ok(((), fds)) = wire::receive_with(&enforcer) {
        let mut fds = fds.into_iter();
        let line: OwnedFd = fds.next().ok_or_else(|| Error("the enforcer sent no line".into()))?;
        let born = sys::spawn::fork_sibling(fds.next().as_ref().map(OwnedFd::as_fd)).doing("start the worker");
        let Some(born) = born.transpose() else {
            // Standard input is the line to the enforcer too, and a worker must not be able to speak on it.
            drop(enforcer);
            dup2_stdin(&line).and_then(|()| setsid()).doing("leave the nursery")?;
            return Ok(Some(line.into()));
        };
        wire::send(&enforcer, &born.map(Pid::as_raw).map_err(|Error(why)| why)).doing("answer the enforcer")?;
    }
    Ok(None)
}
