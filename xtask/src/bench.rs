//! `cargo xtask bench`: each benchmark is a script in `xtask/bench`.

use std::process::ExitCode;

use anyhow::Result;

use crate::process::{Run as _, progress};
use crate::setup::{Tier, Tools};

#[derive(clap::Args)]
pub struct Args {
    name: Benchmark,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Benchmark {
    /// Round trips and bytes to the model, with and without pipes. It uses the Landlock tier on this machine
    Pipes,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let tools = Tools::set_up(Tier::Demo)?;
    progress("Building agsh");
    tools.checkout.command("cargo").arg("build").run()?;
    let script = match args.name {
        Benchmark::Pipes => "xtask/bench/pipes.py",
    };
    tools.checkout.command(tools.venv()?.join("bin/python")).arg(script).envs(tools.host_environment()?).run()?;
    Ok(ExitCode::SUCCESS)
}
