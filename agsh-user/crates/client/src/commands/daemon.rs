//! `agsh daemon`, which executes `agshd` with the same flags, and `agsh daemon stop`.

use std::os::unix::process::CommandExt as _;
use std::process::{Command, ExitCode};

use agsh_base::binary::Binary;
use agsh_base::home::Home;
use agsh_base::output;
use agsh_ipc::installation::Installation;
use agsh_launch::daemon::Daemon;
use agsh_settings::flags;
use anyhow::Context as _;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
#[group(skip)]
pub(crate) struct Args {
    #[command(flatten)]
    flags: flags::Args,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Stop the services. Live runs go on and stay confined, but their verbs and their proxy wait for the next start.
    Stop,
}

pub(crate) fn run(args: &Args) -> ExitCode {
    output::exit_with(match args.action {
        Some(Action::Stop) => stop(),
        None => execute(&args.flags),
    })
}

fn stop() -> anyhow::Result<()> {
    let Some(daemon) = Daemon::find(&Home::from_env())? else {
        output::print_error("the services are not running");
        return Ok(());
    };
    daemon.stop()
}

/// Replaces this process with `agshd`, and returns only on failure. The pid and the fds stay the same, as a service
/// manager expects.
fn execute(flags: &flags::Args) -> anyhow::Result<()> {
    // `agshd` checks the binaries too, but it cannot vouch for its own file before root executes it.
    Installation::open()?;
    // Services that a first run has started make way for these.
    if !flags.check
        && let Ok(Some(daemon)) = Daemon::find(&Home::from_env())
        && daemon.is_in_background()
    {
        flags.tls.read()?;
        daemon.stop()?;
    }
    // Execute the daemon by its path and not by an fd, because `ps` shows the last component of that path.
    let path = Binary::Daemon.path()?;
    let error = Command::new(&path).arg0(Binary::Daemon.name()).args(std::env::args_os().skip(2)).exec();
    Err(error).with_context(|| format!("cannot execute {}", path.display()))
}
