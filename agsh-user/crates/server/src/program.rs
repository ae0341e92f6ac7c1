//! The program `agsh-broker`, which `agshd` starts with a socket to itself as standard input.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitCode;

use agsh_api::tls;
use agsh_audit::{PublicKey, export};
use agsh_base::home::Home;
use agsh_base::output;
use agsh_ipc::batch::BrokerInit;
use agsh_ipc::helper;
use agsh_ipc::settings::{CHECK_ARGUMENT, Network, Settings};
use agsh_ipc::signing::VERIFY_ARGUMENT;
use agsh_settings::logging;
use agsh_sys::{memory, wipe, wire};
use agsh_verbs::jq;
use anyhow::{Context as _, bail};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use prost::Message as _;
use tracing::level_filters::LevelFilter;

use crate::{confinement, human};

pub fn main() -> ExitCode {
    output::exit_with(run())
}

fn run() -> anyhow::Result<()> {
    wipe::start();
    let parent = helper::socket_to_parent()?;
    match std::env::args_os().nth(1) {
        None => serve(parent),
        Some(job) if job == CHECK_ARGUMENT => check(&parent),
        Some(job) if job == VERIFY_ARGUMENT => verify(&parent),
        Some(job) if job == jq::ARGUMENT => {
            confinement::confine_jq()?;
            Ok(jq::serve(&parent)?)
        }
        Some(job) => bail!("agsh-broker has no job named {}", job.display()),
    }
}

fn serve(enforcer: UnixStream) -> anyhow::Result<()> {
    prctl::set_dumpable(false)?;
    prctl::set_name(c"agsh-broker")?;
    memory::share_heap();
    logging::start_logging(LevelFilter::INFO);
    // A limit on the size of files is then an error, as a full disk is.
    SigSet::from(Signal::SIGXFSZ).thread_block()?;
    let home = Home::from_env();
    let (network, sockets) = wire::receive_with(&enforcer).context("cannot receive the listeners from the enforcer")?;
    let (init, fds) = wire::receive_with::<BrokerInit>(&enforcer).context("cannot receive from the enforcer")?;
    // Up to here the broker has one thread, and has read only what the enforcer sent.
    confinement::confine_broker(&home, &init.settings)?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let served = runtime.block_on(async {
        let listeners = human::listeners(network, sockets)?;
        agsh_broker::serve(home, enforcer, init, fds, |local, control| human::open(local, listeners, &control)).await
    });
    runtime.shutdown_background();
    Ok(served?)
}

/// For `agshd --check`.
fn check(enforcer: &UnixStream) -> anyhow::Result<()> {
    prctl::set_dumpable(false)?;
    let (network, settings) = wire::receive(enforcer)?;
    Ok(wire::send(
        enforcer,
        &try_settings(&network, &settings).map_err(|error| agsh_base::error::describe(error.as_ref())),
    )?)
}

/// For `agsh audit verify --log`, which starts this program as whoever ran it.
fn verify(caller: &UnixStream) -> anyhow::Result<()> {
    let (log, key): (PathBuf, String) = wire::receive(caller)?;
    let verify = || anyhow::Ok(agsh_audit::verify_file(&log, &PublicKey::parse(&key).map_err(anyhow::Error::msg)?)?);
    let report =
        verify().map(|report| report.encode_to_vec()).map_err(|error| agsh_base::error::describe(error.as_ref()));
    Ok(wire::send(caller, &report)?)
}

fn try_settings(network: &Network, settings: &Settings) -> anyhow::Result<()> {
    if let Some(pem) = &network.tls {
        tls::acceptor(&pem.certificates, &pem.key, tls::GRPC)?;
    }
    Ok(export::check(&settings.exporters)?)
}
