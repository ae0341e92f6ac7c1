//! Proves that the hooks deny. That they attached proves nothing: a kernel can accept an LSM program
//! and never run it.
//!
//! A child with root's privileges, in a cgroup whose table grants nothing, tries one harmless thing
//! for each family of hooks. Each must fail, and must move the programs' own count of denials.

use std::fs::File;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsFd as _;
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::Kernel;
use crate::enforcer::messages::{Check, RunId};
use crate::enforcer::process::{self, Helper};
use crate::error::{Doing as _, Result};
use crate::{sys, wire};

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Family {
    File,
    Exec,
    Socket,
    Process,
    System,
}

const FAMILIES: [(Family, &str, &str); 5] = [
    (Family::File, "file hooks", "opening a file"),
    (Family::Exec, "exec hooks", "mapping a file as code"),
    (Family::Socket, "socket hooks", "binding a port"),
    (Family::Process, "process hooks", "asking an outside process to trace"),
    (Family::System, "system hooks", "calling bpf"),
];

pub fn prove(kernel: &Kernel) -> Result<Vec<Check>> {
    let cgroup = kernel.create_cgroup(RunId::random().doing("name the probe")?)?;
    let checks = process::start("probe", Some(&cgroup)).and_then(|probe| {
        let checks = question(kernel, cgroup.id, &probe);
        probe.discard();
        checks
    });
    kernel.remove(&cgroup)?;
    checks
}

fn question(kernel: &Kernel, run: u64, probe: &Helper) -> Result<Vec<Check>> {
    wire::receive::<()>(&probe.line).doing("start the probe")?;
    kernel.confine(run, probe.pid, None)?;
    let denials = || kernel.state(run).map_or(0, |state| state.denials);
    let check = |(family, name, attempt): (Family, &str, &str)| {
        let before = denials();
        let denied: bool =
            wire::send(&probe.line, &family).and_then(|()| wire::receive(&probe.line)).doing("ask the probe")?;
        Ok(if denied && denials() > before {
            Check::passed(name, format!("{attempt} was denied"))
        } else {
            let fix = "boot a kernel with CONFIG_BPF_LSM=y, and run agsh outside any container";
            Check::failed(name, format!("{attempt} was not denied by agsh"), fix)
        })
    };
    FAMILIES.into_iter().map(check).collect()
}

/// The probe's side.
pub fn answer(line: &UnixStream) -> Result<()> {
    let file = File::open("/proc/self/exe").doing("open the probe's own program")?;
    wire::send(line, &()).doing("report to the enforcer")?;
    while let Ok(family) = wire::receive(line) {
        let errno = |error: std::io::Error| Errno::from_raw(error.raw_os_error().unwrap_or(0));
        let result = match family {
            Family::File => File::open("/").map(drop).map_err(errno),
            Family::Exec => sys::process::try_executable_mapping(file.as_fd()),
            Family::Socket => UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).map(drop).map_err(errno),
            Family::Process => sys::process::try_being_traced(),
            Family::System => sys::process::try_bpf(),
        };
        wire::send(line, &matches!(result, Err(Errno::EACCES | Errno::EPERM))).doing("answer the enforcer")?;
    }
    Ok(())
}
