//! `agsh daemon`

use std::net::SocketAddr;
use std::process::ExitCode;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::listen::{TlsFlags, parse_address};
use super::{client, settings};
use crate::audit::export;
use crate::doors::tls;
use crate::enforcer;
use crate::enforcer::listeners::Protocol;
use crate::home::Home;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("listeners").multiple(true))]
pub struct Args {
    /// Load the BPF programs when a run first needs them, not at the start.
    #[arg(long)]
    on_demand: bool,
    /// Only check the settings in daemon.toml, and start nothing.
    #[arg(long)]
    check: bool,
    /// Also say how each program loaded.
    #[arg(long)]
    verbose: bool,
    /// Serve the board at this address, such as 127.0.0.1:7878. Port 0 takes any free one.
    #[arg(long, value_name = "ADDR", value_parser = parse_address, group = "listeners")]
    http: Option<SocketAddr>,
    /// Also serve gRPC at this address, to callers with a token.
    #[arg(long, value_name = "ADDR", value_parser = parse_address, group = "listeners")]
    grpc: Option<SocketAddr>,
    #[command(flatten)]
    tls: TlsFlags,
}

fn serve(args: &Args) -> anyhow::Result<()> {
    let home = Home::from_env();
    let (settings, mut network) = settings::load(&home)?;
    for (protocol, address) in [(Protocol::Http, args.http), (Protocol::Grpc, args.grpc)] {
        network.addresses.retain(|(given, _)| *given != protocol || address.is_none());
        network.addresses.extend(address.map(|address| (protocol, address)));
    }
    network.tls = args.tls.read()?.or(network.tls);
    if !args.check {
        return Ok(enforcer::serve(home, args.on_demand, network, settings)?);
    }
    network.check()?;
    network.tls.iter().try_for_each(|pem| tls::acceptor(&pem.certificates, &pem.key, tls::GRPC).map(drop))?;
    Ok(export::check(&settings.exporters)?)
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
    serve(args).map_or_else(
        |error| {
            client::report(&error);
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
