//! `agsh daemon`, which executes `agshd` with the same flags.

use std::os::unix::process::CommandExt as _;
use std::process::{Command, ExitCode};

use agsh_base::binary::Binary;
use agsh_base::output;
use agsh_ipc::installation::Installation;
use anyhow::Context as _;

pub(crate) fn run() -> ExitCode {
    output::exit_with(execute())
}

/// Returns only on failure. The process keeps its id and its descriptors, as a service manager expects.
fn execute() -> anyhow::Result<()> {
    Installation::open()?;
    // By its path, since `ps` shows the last part of what was executed.
    let path = Binary::Daemon.path()?;
    let error = Command::new(&path).arg0(Binary::Daemon.name()).args(std::env::args_os().skip(2)).exec();
    Err(error).with_context(|| format!("cannot execute {}", path.display()))
}
