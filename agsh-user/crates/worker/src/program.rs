//! The entry point of `agsh-worker`. The process starts as the zygote, and each of its forks builds a sandbox and
//! becomes a worker.

use std::process::ExitCode;

use agsh_base::output;
use agsh_ipc::helper;
use agsh_sandbox::{Filters, enter, zygote};

use crate::serve;

pub fn main() -> ExitCode {
    output::exit_with(run())
}

fn run() -> anyhow::Result<()> {
    let enforcer = helper::socket_to_parent()?;
    // The filters are the same for every run, so they are compiled once, before any fork.
    let filters = Filters::compile()?;
    let Some(enforcer) = zygote::serve(enforcer)? else { return Ok(()) };
    let handles = enter::enter(&enforcer, &filters)?;
    enforcer.shutdown(std::net::Shutdown::Both)?;
    serve::serve(handles)
}
