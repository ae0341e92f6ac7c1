//! `cargo xtask test`: the unit tests, and the black-box tests on this machine and in guests.

use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::checkout::HOST_CRATES;
use crate::kernel::{Kernel, Series};
use crate::process::{Run as _, both, progress};
use crate::selection::{GUEST_SUITE, HOST_SUITE, NO_BPF_SUITE, Selection};
use crate::setup::{Tier, Tools};
use crate::suite::{self, Boot, Outcome};
use crate::tally::Tally;

#[derive(clap::Args)]
pub struct Args {
    /// Boot only this kernel: a series such as 6.1, 6.18 or 7.3, or `newest`
    #[arg(long)]
    kernel: Option<Series>,
    /// Run only this part
    #[arg(long)]
    only: Option<Part>,
    /// For pytest. A path under tests/ runs where it belongs, and leaves out all that is not named
    #[arg(last = true, value_name = "PYTEST ARGS")]
    pytest: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// `cargo test`
    Unit,
    /// tests/host, on this machine
    Host,
    /// The tests that need a guest
    Guest,
    /// The guests whose LSM list lacks `bpf`, which `--only guest` includes
    #[value(skip)]
    NoBpf,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut selection = Selection::parse(&args.pytest)?;
    if selection.paths.is_empty() {
        selection.marker = Some("not long");
    }
    let parts = match args.only {
        None => [Part::Unit, Part::Host, Part::Guest, Part::NoBpf].as_slice(),
        Some(Part::Guest) => &[Part::Guest, Part::NoBpf],
        Some(only) => &[only],
    };
    run_parts(&Tools::set_up(Tier::Tests)?, &selection, parts, args.kernel)
}

/// `cargo xtask slow-test long`: the tests that [`run`] leaves out, on the same kernels.
pub fn run_long(tools: &Tools, pytest: &[String], kernel: Option<Series>) -> Result<ExitCode> {
    let selection = Selection { marker: Some("long"), ..Selection::parse(pytest)? };
    run_parts(tools, &selection, &[Part::Host, Part::Guest], kernel)
}

fn run_parts(tools: &Tools, selection: &Selection, parts: &[Part], kernel: Option<Series>) -> Result<ExitCode> {
    let unit = parts.contains(&Part::Unit) && selection.paths.is_empty();
    let mut series = Vec::new();
    if parts.contains(&Part::Guest) && (selection.includes(GUEST_SUITE) || selection.includes(NO_BPF_SUITE)) {
        series = kernel.map_or_else(|| vec![Series::OLDEST, Series::Newest, Series::DEFAULT], |only| vec![only]);
    }
    let fetch = || {
        if !series.is_empty() {
            compile_guest_tests(tools)?;
        }
        series.iter().map(|&series| Kernel::fetch(&tools.cache, series)).collect::<Result<Vec<_>>>()
    };
    progress("Building agsh");
    // Development dependencies change the features of the others, so building the tests later would build much twice.
    let build = || cargo(tools).arg("build").args(HOST_CRATES).args(unit.then_some("--all-targets")).run();
    let (kernels, ()) = both(fetch, build)?;

    let mut boots = match kernels.as_slice() {
        [oldest, newest, default] => vec![
            Boot::with_bpf(oldest, &["--share=oldest"]),
            Boot::with_bpf(newest, &["--share=newest"]),
            Boot::without_bpf(default),
        ],
        [only] => vec![Boot::with_bpf(only, &[]), Boot::without_bpf(only)],
        _ => Vec::new(),
    };
    boots.retain(|boot| boot.suite == GUEST_SUITE || parts.contains(&Part::NoBpf));
    // The tests on this machine mostly wait, so they run beside the guests.
    let host = parts.contains(&Part::Host) && selection.includes(HOST_SUITE);
    let on_this_machine = || {
        both(
            || Ok(unit.then(|| Outcome::of("unit", |tally| unit_tests(tools, tally)))),
            || if host { host_suite(tools, selection) } else { Ok(Vec::new()) },
        )
    };
    let ((unit, host), guests) = both(on_this_machine, || Ok(suite::run_all(tools, selection, &boots)))?;
    Ok(suite::report(unit.into_iter().chain(host).chain(guests)))
}

/// Cargo, set to build unit tests quickly. A wrapper that the user has set, such as a cache, is left in place.
fn cargo(tools: &Tools) -> Command {
    const WRAPPER: &str = "RUSTC_WRAPPER";
    let mut cargo = tools.checkout.command("cargo");
    if std::env::var_os(WRAPPER).is_none() {
        cargo.env(WRAPPER, tools.checkout.root.join("xtask/rustc-for-tests.sh"));
    }
    cargo
}

/// Leaves the byte code of the guests' tests in the checkout. A guest would take half a minute to compile them.
pub fn compile_guest_tests(tools: &Tools) -> Result<()> {
    let mut python = tools.checkout.command(tools.venv()?.join("bin/python"));
    python.args(["xtask/compile_tests.py", GUEST_SUITE, NO_BPF_SUITE, "tests/support"]);
    python.env_remove("PYTHONPYCACHEPREFIX").run()
}

fn unit_tests(tools: &Tools, tally: &mut Tally) -> Result<()> {
    let status = cargo(tools).args(["test", "--no-fail-fast"]).args(HOST_CRATES).stream(|line| {
        println!("{line}");
        tally.read_cargo(line);
    })?;
    ensure!(status.success(), "cargo test failed ({status})");
    Ok(())
}

/// Runs the whole suite in two halves at once, so that one works while the other waits.
fn host_suite(tools: &Tools, selection: &Selection) -> Result<Vec<Outcome>> {
    let run = |name, half| Ok(Outcome::of(name, |tally| host_tests(tools, selection, name, half, tally)));
    if !selection.paths.is_empty() || selection.marker == Some("long") {
        return Ok(vec![run("host", None)?]);
    }
    let (first, second) = both(|| run("host 1/2", Some("--half=0")), || run("host 2/2", Some("--half=1")))?;
    Ok(vec![first, second])
}

fn host_tests(tools: &Tools, selection: &Selection, name: &str, half: Option<&str>, tally: &mut Tally) -> Result<()> {
    let mut pytest = tools.checkout.command(tools.venv()?.join("bin/python"));
    let status =
        pytest.args(selection.arguments(HOST_SUITE)).args(half).envs(tools.host_environment()?).stream(|line| {
            println!("[{name}] {line}");
            tally.read_pytest(line);
        })?;
    ensure!(status.code().is_some_and(|code| selection.accepts(code)), "pytest failed ({status})");
    Ok(())
}
