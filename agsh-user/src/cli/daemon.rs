//! `agsh daemon`

use std::process::ExitCode;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::client;
use crate::enforcer;
use crate::home::Home;

#[derive(clap::Args)]
pub struct Args {
    /// Load the BPF programs when a run first needs them, not at the start.
    #[arg(long)]
    on_demand: bool,
    /// Also say how each program loaded.
    #[arg(long)]
    verbose: bool,
}

/// Sends a service's own messages to standard error.
pub fn start_logging(level: LevelFilter) {
    // The BPF programs' own diagnostics come as warnings.
    let filter = Targets::new().with_default(LevelFilter::WARN).with_target("agsh", level);
    // Reporting that standard error is closed would panic, and end the service.
    let format = tracing_subscriber::fmt().with_writer(std::io::stderr).log_internal_errors(false);
    format.with_max_level(level).finish().with(filter).init();
}

pub fn run(args: &Args) -> ExitCode {
    start_logging(if args.verbose { LevelFilter::DEBUG } else { LevelFilter::INFO });
    enforcer::serve(Home::from_env(), args.on_demand).map_or_else(
        |error| {
            client::report(&error.into());
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
