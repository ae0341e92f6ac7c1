//! `agsh run`: runs a command in a sandbox, in the foreground.

use std::ffi::OsString;
use std::process::ExitCode;

use crate::broker_client::BrokerClient;
use crate::run::foreground::run_in_foreground;
use crate::run::prepare::RunFlags;
use crate::run::work::Work;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: RunFlags,
    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn run(Args { flags, command }: Args, broker: &dyn BrokerClient) -> ExitCode {
    run_in_foreground(&flags, &Work::Command(command), broker)
}
