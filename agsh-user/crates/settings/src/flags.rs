//! The flags of `agshd`, which `agsh daemon` has too.

use std::net::SocketAddr;

use crate::listen::{TlsFlags, parse_address};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("listeners").multiple(true))]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
pub struct Args {
    /// Load the BPF programs when a run first needs them, not at the start.
    #[arg(long)]
    pub on_demand: bool,
    /// Marks services that a command has started, and that `agsh daemon` may replace.
    #[arg(long, hide = true)]
    pub background: bool,
    /// Only check the settings in daemon.toml, and start nothing.
    #[arg(long)]
    pub check: bool,
    /// Also say how each program loaded.
    #[arg(long)]
    pub verbose: bool,
    /// Serve the board at this address, such as 127.0.0.1:7878. Port 0 takes any free one.
    #[arg(long, value_name = "ADDR", value_parser = parse_address, group = "listeners")]
    pub http: Option<SocketAddr>,
    /// Also serve gRPC at this address, to callers with a token.
    #[arg(long, value_name = "ADDR", value_parser = parse_address, group = "listeners")]
    pub grpc: Option<SocketAddr>,
    #[command(flatten)]
    pub tls: TlsFlags,
}
