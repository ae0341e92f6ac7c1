//! Starts workers, by forking a small process that does nothing else.
//!
//! Executing agsh for each run would take a quarter of a start, and a private copy of the program's relocated data.
//! The nursery is a fresh program with one thread, and sees nothing of any run, so a worker has none of the
//! enforcer's memory and none of another user's manifest.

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

/// The enforcer's side. The process is started when it is first needed, and exits when its line closes.
#[derive(Default)]
pub(crate) struct Zygote(Mutex<Option<Helper>>);

impl Zygote {
    /// The worker is this process's child. With a cgroup it is born in it, as the first process of new namespaces.
    pub(crate) fn start_worker(&self, installation: &Installation, cgroup: Option<&Cgroup>) -> Result<Helper> {
        let directory = cgroup.map(Cgroup::directory).transpose()?;
        let ask = |zygote: &Helper| {
            let (line, far_end) = helper::socket_pair()?;
            let fds: Vec<_> = [far_end.as_fd()].into_iter().chain(directory.as_ref().map(|it| it.as_fd())).collect();
            let born = wire::send_with(&zygote.socket, &(), &fds)
                .and_then(|()| wire::receive::<Result<i32, String>>(&zygote.socket))
                .context("cannot have a worker started")?;
            Ok(born.map(|pid| Helper { pid: Pid::from_raw(pid), socket: line }).map_err(Error::new))
        };
        let mut zygote = lock(&self.0);
        if let Some(Ok(worker)) = zygote.as_ref().map(ask) {
            return worker;
        }
        zygote.take().into_iter().for_each(Helper::discard);
        ask(zygote.insert(helper::start(&installation.program(Binary::Worker), Binary::Worker, &[], None)?)).flatten()
    }
}
