//! Set-up, tests, guests and the demo. It builds with nothing but Rust and a C linker, and installs the rest.
#![expect(unreachable_pub, reason = "a program exports nothing")]

mod apt;
mod arch;
mod archive;
mod audit;
mod backports;
mod bench;
mod build;
mod cache;
mod checkout;
mod demo;
mod disk;
mod foreign_root;
mod fuzz;
mod graph;
mod guest;
mod kernel;
mod lint;
mod package;
mod process;
mod qemu;
mod release;
mod selection;
mod setup;
mod slow;
mod structure;
mod suite;
mod tally;
mod test;
mod toolchain;
mod vm;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::kernel::{Kernel, Series};
use crate::setup::{Tier, Tools};

/// Set-up, tests, guests and the demo of agsh. Each task first installs what it lacks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what is missing, with sudo where that takes root
    Setup {
        /// What to set up for
        #[arg(long = "for", value_name = "TIER", default_value = "tests")]
        tier: Tier,
    },
    /// Show agsh at work in an emulated guest
    Demo(demo::Args),
    /// Run the tests, on this machine and in a guest for each kernel
    Test(test::Args),
    /// Run one of the suites that take too long for `test`
    SlowTest(slow::Args),
    /// Build a .deb, an .rpm and a tarball for each processor
    Package(package::Args),
    /// Measure something, and print a table
    Bench(bench::Args),
    /// Fuzz the parsers, with libFuzzer
    Fuzz(fuzz::Args),
    /// Check the formatting and run the linters
    Lint,
    /// Check the licences of the dependencies, and look for security advisories about them
    Audit(audit::Args),
    /// Run a command as root in an emulated guest that has agsh
    Vm(vm::Args),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Setup { tier } => set_up(tier),
        Task::Demo(args) => demo::run(&args),
        Task::Test(args) => test::run(&args),
        Task::SlowTest(args) => slow::run(&args),
        Task::Package(args) => package::run(&args),
        Task::Bench(args) => bench::run(&args),
        Task::Fuzz(args) => fuzz::run(&args),
        Task::Lint => lint::run(),
        Task::Audit(args) => audit::run(&args),
        Task::Vm(args) => vm::run(&args),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn set_up(tier: Tier) -> Result<ExitCode> {
    let tools = Tools::set_up(tier)?;
    let kernels = match tier {
        Tier::Build => &[],
        Tier::Demo => &[Series::DEFAULT][..],
        Tier::Tests => &[Series::OLDEST, Series::DEFAULT, Series::Newest],
    };
    for &series in kernels {
        Kernel::fetch(&tools.cache, series)?;
    }
    process::progress("All set: `cargo build --release` makes the binaries in target/release");
    Ok(ExitCode::SUCCESS)
}
