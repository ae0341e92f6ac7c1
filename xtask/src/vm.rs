//! `cargo xtask vm`: one command in a guest.

use std::env;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use crate::arch::Arch;
use crate::build;
use crate::guest::{self, Guest, Processors};
use crate::kernel::{Kernel, Series};
use crate::process::{forward, quote};
use crate::setup::{Tier, Tools};

#[derive(clap::Args)]
pub struct Args {
    /// The kernel to boot: a series such as 6.1, 6.18 or 7.3, or `newest`
    #[arg(long, default_value_t = Series::DEFAULT)]
    kernel: Series,
    /// The processor to emulate
    #[arg(long, default_value_t = Arch::HOST)]
    arch: Arch,
    /// More for the kernel's command line
    #[arg(long, value_name = "ARGS", default_value = "", hide_default_value = true)]
    append: String,
    /// Stop the guest and fail after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    timeout: u64,
    /// Use one processor whose clock counts instructions, so that timings repeat
    #[arg(long)]
    icount: bool,
    /// Use the agsh that was built last
    #[arg(long)]
    no_build: bool,
    /// One word is a line of bash; several are a program and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<String>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let tools = Tools::set_up(Tier::Tests)?;
    let kernel = Kernel::fetch_for(&tools.cache, args.arch, args.kernel)?;
    if !args.no_build {
        build::binaries(&tools, args.arch, false)?;
    }
    let line = match args.command.as_slice() {
        [line] => line.clone(),
        words => words.iter().map(quote).collect::<Vec<_>>().join(" "),
    };
    let guest = Guest {
        tools: &tools,
        kernel: &kernel,
        append: &args.append,
        timeout: Duration::from_secs(args.timeout),
        processors: if args.icount { Processors::Counted } else { Processors::Two },
        directory: &if args.arch == Arch::HOST { env::current_dir()? } else { guest::REPO.into() },
    };
    Ok(guest.run(&line, forward)?.into())
}
