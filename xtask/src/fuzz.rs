//! `cargo xtask fuzz`: runs the unit tests of the modules named `fuzz` under libFuzzer.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context as _, Result, ensure};

use crate::checkout::Checkout;
use crate::process::{Run as _, progress};
use crate::setup::{Tier, Tools};

/// Debian's build, so that no other build of agsh depends on libFuzzer or a C++ compiler.
const PACKAGES: [&str; 2] = ["libfuzzer-14-dev", "libstdc++-12-dev"];
/// Naming the target keeps [`RUSTC_FLAGS`] from the build scripts, and this build apart from the usual one.
const TARGET: &str = "--target=x86_64-unknown-linux-gnu";
/// For every crate, since a parser and its fuzz target can be in different ones.
const RUSTC_FLAGS: [&str; 8] = [
    "--cfg=fuzzing",
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=3",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
    "-Clink-arg=/usr/lib/llvm-14/lib/libFuzzer.a",
    "-Clink-arg=-lstdc++",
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

struct Target {
    name: String,
    /// The unit tests of its crate.
    program: String,
    /// Its full name among those.
    test: String,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let tools = Tools::set_up(Tier::Build)?;
    crate::apt::install(&tools.cache, &PACKAGES)?;
    let checkout = &tools.checkout;
    let mut known = Vec::new();
    for program in build(checkout)? {
        let listed = checkout.command(&program).args(["--list", "fuzz::"]).read()?;
        for test in listed.lines().filter_map(|line| line.strip_suffix(": test")) {
            let name = test.rsplit("::").next().unwrap_or(test);
            known.push(Target { name: name.into(), program: program.clone(), test: test.into() });
        }
    }
    let names: Vec<_> = known.iter().map(|target| target.name.as_str()).collect();
    for target in &args.targets {
        ensure!(names.contains(&target.as_str()), "there is no target {target}; use one of: {}", names.join(", "));
    }

    let mut failed = Vec::new();
    for Target { name, program, test } in &known {
        if !args.targets.is_empty() && !args.targets.contains(name) {
            continue;
        }
        progress(format_args!("Fuzzing {name}"));
        if !fuzz(checkout, program, test, &checkout.target.join("fuzz").join(name), args.seconds)? {
            failed.push(name.as_str());
        }
    }
    let kept = checkout.target.join("fuzz");
    ensure!(failed.is_empty(), "these failed, and their inputs are under {}: {}", kept.display(), failed.join(", "));
    Ok(ExitCode::SUCCESS)
}

/// The paths of the instrumented unit tests, of each crate that has a fuzz target.
fn build(checkout: &Checkout) -> Result<Vec<String>> {
    progress("Building the targets");
    let mut tree = checkout.command("cargo");
    tree.args(["tree", "--workspace", "--invert=agsh-fuzz", "--edges=dev", "--depth=1", "--prefix=none"]);
    let mut cargo = checkout.command("cargo");
    cargo.args(["test", "--no-run", "--lib", TARGET, "--message-format=json-render-diagnostics"]);
    for user in tree.read()?.lines().skip(1).filter_map(|line| line.split(' ').next()) {
        cargo.args(["--package", user]);
    }
    let mut programs = Vec::new();
    let status = cargo.env("RUSTFLAGS", RUSTC_FLAGS.join(" ")).stream(|line| {
        let path = line.split_once(r#""executable":""#).and_then(|(_, rest)| rest.split('"').next());
        programs.extend(path.map(String::from));
    })?;
    ensure!(status.success(), "the targets did not build");
    Ok(programs)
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
