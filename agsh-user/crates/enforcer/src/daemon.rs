//! The command line of `agshd`.

use std::process::ExitCode;

use agsh_base::home::Home;
use agsh_base::output;
use agsh_bpf::probe;
use agsh_host::files;
use agsh_ipc::helper;
use agsh_ipc::installation::Installation;
use agsh_ipc::settings::Protocol;
use agsh_settings::flags::Args;
use agsh_settings::{file, logging};
use agsh_sys::wipe;
use clap::Parser;
use tracing::level_filters::LevelFilter;

use crate::broker::BrokerProcess;
use crate::serve;

/// Runs agsh's services in the foreground. `agsh daemon` executes this program.
#[derive(Parser)]
#[command(name = "agshd", version)]
struct Cli {
    #[command(flatten)]
    args: Args,
}

pub fn main() -> ExitCode {
    if std::env::args_os().skip(1).eq([probe::ARGUMENT]) {
        return output::exit_with(run_as_probe());
    }
    output::exit_with(run(&Cli::parse().args))
}

/// Runs as the probe of the self-test, for which the enforcer executes its own binary.
fn run_as_probe() -> anyhow::Result<()> {
    Ok(probe::serve(&helper::socket_to_parent()?)?)
}

fn run(args: &Args) -> anyhow::Result<()> {
    // The settings hold keys and passwords, so freed memory is wiped from before they are read.
    wipe::start();
    logging::start_logging(if args.verbose { LevelFilter::DEBUG } else { LevelFilter::INFO });
    let home = Home::from_env();
    let (settings, mut network) = file::load(&home)?;
    // A flag overrides the same setting in `daemon.toml`.
    for (protocol, address) in [(Protocol::Http, args.http), (Protocol::Grpc, args.grpc)] {
        if let Some(address) = address {
            network.addresses.retain(|(given, _)| *given != protocol);
            network.addresses.push((protocol, address));
        }
    }
    if let Some(tls) = args.tls.read()? {
        network.tls = Some(tls);
    }
    if args.check {
        network.check()?;
        files::list(&home).iter().try_for_each(|path| files::check(&home, path))?;
        return Ok(BrokerProcess::check(&Installation::open()?, &home, &network, &settings)?);
    }
    Ok(serve::serve(home, args.on_demand, network, settings)?)
}
