//! Starts workers by asking the zygote, a small process that does nothing but fork them.
//!
//! Executing a binary for each run would slow every start, and give each worker a private copy of the relocated data.
//! The zygote is a freshly executed program with one thread, and sees nothing of any run. So a worker has none of the
//! enforcer's memory, and nothing of another user's manifest.

use std::fs::File;
use std::os::fd::AsFd as _;
use std::sync::Mutex;

use agsh_base::binary::Binary;
use agsh_base::error::{Context as _, Error, Result};
use agsh_base::sync::lock;
use agsh_bpf::Cgroup;
use agsh_ipc::helper::{self, Helper};
use agsh_ipc::installation::Installation;
use agsh_sys::wire;
use nix::unistd::Pid;

/// The enforcer's handle on the zygote. The process is started on first use, and exits when its socket closes.
#[derive(Default)]
pub(crate) struct Zygote(Mutex<Option<Helper>>);

impl Zygote {
    /// Starts a worker, as a child of this process. With a cgroup, the worker is created in it, as the first process of
    /// new namespaces. A zygote that fails to reply is replaced, once.
    pub(crate) fn start_worker(&self, installation: &Installation, cgroup: Option<&Cgroup>) -> Result<Helper> {
        let directory = cgroup.map(Cgroup::directory).transpose()?;
        let mut slot = lock(&self.0);
        if let Some(zygote) = &*slot
            && let Ok(reply) = request_fork(zygote, directory.as_ref())
        {
            return reply;
        }
        if let Some(failed) = slot.take() {
            failed.discard();
        }
        let zygote = slot.insert(helper::start(&installation.program(Binary::Worker), Binary::Worker, &[], None)?);
        request_fork(zygote, directory.as_ref())?
    }
}

/// The outer error means that the zygote did not reply, and the inner error that it could not fork.
fn request_fork(zygote: &Helper, cgroup: Option<&File>) -> Result<Result<Helper>> {
    let (socket, workers_end) = helper::socket_pair()?;
    let mut fds = vec![workers_end.as_fd()];
    if let Some(cgroup) = cgroup {
        fds.push(cgroup.as_fd());
    }
    let reply = wire::send_with(&zygote.socket, &(), &fds)
        .and_then(|()| wire::receive::<Result<i32, String>>(&zygote.socket))
        .context("cannot have a worker started")?;
    Ok(match reply {
        Ok(pid) => Ok(Helper { pid: Pid::from_raw(pid), socket }),
        Err(reason) => Err(Error::new(reason)),
    })
}
