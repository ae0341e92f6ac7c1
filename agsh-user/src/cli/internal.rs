//! `agsh internal`: the processes that agsh itself starts. Most take their orders on standard input, and each
//! has only the privileges of whoever started it.

use std::os::fd::AsFd as _;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use anyhow::Context as _;
use tracing::level_filters::LevelFilter;

use super::{client, daemon};
use crate::enforcer::{cage, kernel, nursery};
use crate::home::Home;
use crate::{broker, doors, verbs, worker};

#[derive(clap::Subcommand)]
pub enum Job {
    Broker,
    Worker,
    Probe,
    Jq,
    Seal,
    Deputy,
    Chat,
    Plan(super::plan::Inner),
}

pub fn run(job: &Job) -> ExitCode {
    work(job).map_or_else(
        |error| {
            client::report(&error);
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn work(job: &Job) -> anyhow::Result<()> {
    let line = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().context("cannot take standard input")?);
    match job {
        Job::Probe => Ok(kernel::probe::answer(&line)?),
        Job::Seal => Ok(crate::enforcer::seal(&line)?),
        Job::Deputy => super::deputy::serve(&line),
        Job::Chat => super::agent::chat(),
        Job::Plan(inner) => super::plan::conduct(inner),
        Job::Jq => Ok(verbs::jq::serve(&line)?),
        Job::Worker => serve_as_worker(line),
        Job::Broker => serve_as_broker(line),
    }
}

/// What is the same for every run is done first, and once.
fn serve_as_worker(line: UnixStream) -> anyhow::Result<()> {
    let filters = cage::Filters::compile()?;
    let Some(line) = nursery::serve(line)? else { return Ok(()) };
    let inheritance = cage::enter(&line, &filters)?;
    line.shutdown(std::net::Shutdown::Both)?;
    worker::serve(inheritance)
}

fn serve_as_broker(line: UnixStream) -> anyhow::Result<()> {
    crate::sys::wipe::start();
    crate::sys::memory::share_heap();
    daemon::start_logging(LevelFilter::INFO);
    // A limit on the size of files is then an error, as a full disk is.
    nix::sys::signal::SigSet::from(nix::sys::signal::Signal::SIGXFSZ).thread_block()?;
    nix::sys::prctl::set_name(c"agsh-broker")?;
    nix::sys::prctl::set_no_new_privs()?;
    nix::sys::prctl::set_dumpable(false)?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let served = runtime.block_on(async {
        let network = doors::human::receive_listeners(&line)?;
        broker::serve(Home::from_env(), line, |local, control| doors::human::open(local, network, &control)).await
    });
    runtime.shutdown_background();
    Ok(served?)
}
