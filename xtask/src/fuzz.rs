//! `cargo xtask fuzz`: runs the unit tests of the modules named `fuzz` under libFuzzer.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context as _, Result, ensure};

use crate::checkout::Checkout;
use crate::process::{Run as _, progress};
use crate::setup::{Tier, Tools};

/// Debian's build, so that no other build of agsh depends on libFuzzer or a C++ compiler.
const PACKAGES: [&str; 2] = ["libfuzzer-14-dev", "libstdc++-12-dev"];
/// For agsh's own crate only, so that its dependencies need not be built again.
const RUSTC_FLAGS: [&str; 9] = [
    "--cfg=fuzzing",
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=3",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
    "-Lnative=/usr/lib/llvm-14/lib",
    "-lstatic=Fuzzer",
    "-lstdc++",
];
/// An input fails if it takes more seconds or MiB than this. The costliest manifest that agsh takes needs far less.
const CAPS: [&str; 3] = ["-timeout=10", "-rss_limit_mb=512", "-max_len=2048"];
/// libFuzzer looks at the memory once a second. This stops what grows faster.
const HARD_CAP: &str = "--data=2147483648";

#[derive(clap::Args)]
pub struct Args {
    /// The targets [default: all]
    targets: Vec<String>,
    /// How long to run each
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let tools = Tools::set_up(Tier::Build)?;
    crate::apt::install(&tools.cache, &PACKAGES)?;
    let (checkout, program) = (&tools.checkout, build(&tools.checkout)?);
    let listed = checkout.command(&program).args(["--list", "::fuzz::"]).read()?;
    let tests = listed.lines().filter_map(|line| line.strip_suffix(": test"));
    let known: Vec<_> = tests.filter_map(|test| Some((test.rsplit_once("::")?.1, test))).collect();
    let names: Vec<_> = known.iter().map(|(name, _)| *name).collect();
    for target in &args.targets {
        ensure!(names.contains(&target.as_str()), "there is no target {target}; use one of: {}", names.join(", "));
    }

    let mut failed = Vec::new();
    for (name, test) in
        known.iter().filter(|(name, _)| args.targets.is_empty() || args.targets.iter().any(|it| it == name))
    {
        progress(format_args!("Fuzzing {name}"));
        if !fuzz(checkout, &program, test, &checkout.target.join("fuzz").join(name), args.seconds)? {
            failed.push(*name);
        }
    }
    let kept = checkout.target.join("fuzz");
    ensure!(failed.is_empty(), "these failed, and their inputs are under {}: {}", kept.display(), failed.join(", "));
    Ok(ExitCode::SUCCESS)
}

/// The path of the instrumented unit tests.
fn build(checkout: &Checkout) -> Result<String> {
    progress("Building the targets");
    let (mut cargo, mut program) = (checkout.command("cargo"), None);
    cargo.args([
        "rustc",
        "--package",
        "agsh",
        "--lib",
        "--profile",
        "test",
        "--message-format=json-render-diagnostics",
    ]);
    let status = cargo.arg("--").args(RUSTC_FLAGS).stream(|line| {
        let path = line.split_once(r#""executable":""#).and_then(|(_, rest)| rest.split('"').next());
        program = path.map(String::from).or(program.take());
    })?;
    program.filter(|_| status.success()).context("the targets did not build")
}

/// Whether no input failed. `directory` keeps the corpus for the next time, and each input that did fail.
fn fuzz(checkout: &Checkout, program: &str, test: &str, directory: &Path, seconds: u32) -> Result<bool> {
    let place = directory.display();
    let own = format!("-max_total_time={seconds}\n-artifact_prefix={place}/\n{place}/corpus");
    let arguments = [&CAPS[..], &["-verbosity=0", "-print_funcs=0", "-print_final_stats=1", &own]].concat().join("\n");
    let mut command = checkout.command("prlimit");
    // The test unblocks the signal of libFuzzer's timer for its own thread.
    command.args([
        HARD_CAP,
        "--core=0",
        "env",
        "--block-signal=ALRM",
        program,
        "--exact",
        test,
        "--nocapture",
        "--quiet",
    ]);
    command.env("AGSH_FUZZ_DIR", directory).env("AGSH_FUZZ_ARGS", arguments);
    Ok(command.status().context("cannot start prlimit")?.success())
}
