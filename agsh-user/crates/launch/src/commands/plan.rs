//! `agsh plan`: reads a plan, and runs it in the foreground.

use std::path::PathBuf;
use std::process::ExitCode;

use agsh_base::exit_code::EXIT_FAILED;
use agsh_base::output;

use crate::broker_client::BrokerClient;
use crate::plan::file::read_plan;
use crate::plan::scheduler::Options;
use crate::run::foreground::run_in_foreground;
use crate::run::prepare::RunFlags;
use crate::run::work::Work;

#[derive(clap::Args)]
pub struct Args {
    /// The plan, as a TOML file.
    file: PathBuf,
    #[command(flatten)]
    flags: RunFlags,
    #[command(flatten)]
    options: Options,
}

pub fn run(Args { file, flags, options }: Args, broker: &dyn BrokerClient) -> ExitCode {
    match read_plan(&file) {
        Ok(plan) => run_in_foreground(&flags, &Work::Plan { plan: Box::new(plan), flags: options.to_flags() }, broker),
        Err(error) => {
            output::report(&error);
            ExitCode::from(EXIT_FAILED)
        }
    }
}
