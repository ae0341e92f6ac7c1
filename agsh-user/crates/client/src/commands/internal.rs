//! `agsh internal`: hidden commands for the helper processes that agsh itself starts.

use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use agsh_base::output;
use agsh_ipc::account::Account;
use agsh_ipc::helper;
use agsh_launch::plan::scheduler;
use agsh_launch::seal_helper;
use agsh_launch::unattended::launcher;

use crate::changes::for_board;
use crate::commands::agent;
use crate::grpc_broker::GrpcBroker;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    Seal(AccountArgs),
    Unattended(AccountArgs),
    Changes(AccountArgs),
    Chat,
    Plan(scheduler::Args),
}

/// The enforcer starts these helpers as root, and passes the account that they must switch to as arguments.
#[derive(clap::Args)]
pub(crate) struct AccountArgs {
    /// The uid, the gid and the supplementary groups.
    ids: Vec<u32>,
}

impl AccountArgs {
    /// Switches permanently to the account, and only then opens the socket that carries the helper's input.
    fn become_user(&self) -> anyhow::Result<UnixStream> {
        Account::from_arguments(&self.ids)?.assume()?;
        nix::sys::prctl::set_name(c"agsh")?;
        Ok(helper::socket_to_parent()?)
    }
}

pub(crate) fn run(command: &Command) -> ExitCode {
    output::exit_with(work(command))
}

fn work(command: &Command) -> anyhow::Result<()> {
    match command {
        Command::Seal(account) => Ok(seal_helper::seal(&account.become_user()?)?),
        Command::Unattended(account) => launcher::serve(&account.become_user()?, &GrpcBroker),
        Command::Changes(account) => for_board::serve(&account.become_user()?),
        Command::Chat => agent::chat(),
        Command::Plan(inner) => scheduler::run_plan(inner),
    }
}
