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

/// Replaces this process with `agshd`, and returns only on failure. The pid and the fds stay the same, as a service
/// manager expects.
fn execute() -> anyhow::Result<()> {
    // `agshd` checks the binaries too, but it cannot vouch for its own file before root executes it.
    Installation::open()?;
    // Execute the daemon by its path and not by an fd, because `ps` shows the last component of that path.
    let path = Binary::Daemon.path()?;
    let error = Command::new(&path).arg0(Binary::Daemon.name()).args(std::env::args_os().skip(2)).exec();
    Err(error).with_context(|| format!("cannot execute {}", path.display()))
}
