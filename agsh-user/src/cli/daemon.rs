//! `agsh daemon`

use std::fs::File;
use std::io::Read as _;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, ensure};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::client;
use crate::enforcer;
use crate::enforcer::listeners::{Network, Protocol, Tls};
use crate::home::Home;

/// Many times the longest chain that a client would accept.
const MAX_PEM_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("listeners").multiple(true))]
pub struct Args {
    /// Load the BPF programs when a run first needs them, not at the start.
    #[arg(long)]
    on_demand: bool,
    /// Also say how each program loaded.
    #[arg(long)]
    verbose: bool,
    /// Serve the board at this address, such as 127.0.0.1:7878. Port 0 takes any free one.
    #[arg(long, value_name = "ADDR", value_parser = parse_address, group = "listeners")]
    http: Option<SocketAddr>,
    /// Also serve gRPC at this address, to callers with a token.
    #[arg(long, value_name = "ADDR", value_parser = parse_address, group = "listeners")]
    grpc: Option<SocketAddr>,
    /// Speak TLS at those addresses, with this chain of certificates in PEM. Any address but loopback needs it.
    #[arg(long, value_name = "FILE", requires_all = ["tls_key", "listeners"])]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM.
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let numeric = text.strip_prefix("localhost:").map_or_else(|| text.into(), |port| format!("127.0.0.1:{port}"));
    numeric.parse().map_err(|_| "write an IP address and a port, such as 127.0.0.1:7878 or [::]:7878")
}

fn read_pem(path: &Path) -> anyhow::Result<String> {
    let mut text = String::new();
    let read = File::open(path).and_then(|file| file.take(MAX_PEM_BYTES + 1).read_to_string(&mut text));
    let len = read.with_context(|| format!("cannot read {} as PEM", path.display()))?;
    ensure!(len as u64 <= MAX_PEM_BYTES, "{} is over {MAX_PEM_BYTES} bytes", path.display());
    Ok(text)
}

fn serve(args: &Args) -> anyhow::Result<()> {
    let asked = [(Protocol::Http, args.http), (Protocol::Grpc, args.grpc)];
    let addresses = asked.into_iter().filter_map(|(protocol, address)| Some((protocol, address?))).collect();
    let tls = match (&args.tls_cert, &args.tls_key) {
        (Some(chain), Some(key)) => Some(Tls { certificates: read_pem(chain)?, key: read_pem(key)? }),
        _ => None,
    };
    Ok(enforcer::serve(Home::from_env(), args.on_demand, Network { addresses, tls })?)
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
