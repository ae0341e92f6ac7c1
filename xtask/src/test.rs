//! `cargo xtask test`: the unit tests, and the black-box tests on this machine and in guests.

use std::path::Path;
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::checkout::HOST_CRATES;
use crate::guest::{self, Guest, Processors};
use crate::kernel::{Kernel, Series};
use crate::process::{Run as _, both, for_each_line, progress, quote};
use crate::setup::{Tier, Tools};
use crate::tally::Tally;

/// One for each core of a small machine.
const GUESTS_AT_ONCE: usize = 2;
/// Only a hang takes this long, even on a busy machine.
const GUEST_TIMEOUT: Duration = Duration::from_mins(40);
/// pytest's exit status when its arguments select nothing.
const NO_TESTS: i32 = 5;

const HOST_SUITE: &str = "tests/host";
/// Each directory with what it adds to the kernel's command line, the longest first.
/// With full preemption a hook can be interrupted halfway, even on one processor.
const GUEST_SUITES: [(&str, &str); 2] =
    [("tests/guest", "preempt=full"), ("tests/no_bpf", "lsm=landlock,lockdown,yama,apparmor")];

#[derive(clap::Args)]
pub struct Args {
    /// Boot only this kernel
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
}

/// How one suite went.
struct Outcome {
    name: String,
    tally: Tally,
    time: Duration,
}

impl Outcome {
    /// Runs a suite that counts its tests as it goes. One that breaks without a failed test counts as one.
    fn of(name: &str, suite: impl FnOnce(&mut Tally) -> Result<()>) -> Self {
        progress(format_args!("Testing: {name}"));
        let (start, mut tally) = (Instant::now(), Tally::default());
        if let Err(error) = suite(&mut tally) {
            eprintln!("[{name}] error: {error:#}");
            tally.failed = tally.failed.max(1);
        }
        Self { name: name.to_owned(), tally, time: start.elapsed() }
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let selection = Selection { is_shared_out: args.kernel.is_none(), ..Selection::parse(&args.pytest)? };
    let tools = Tools::set_up(Tier::Tests)?;
    let wanted = |part| args.only.is_none_or(|only| only == part);
    let unit = wanted(Part::Unit) && selection.paths.is_empty();
    let series = args.kernel.as_ref().map_or(Series::value_variants(), std::slice::from_ref);
    let series = series
        .iter()
        .filter(|_| wanted(Part::Guest) && GUEST_SUITES.iter().any(|(suite, _)| selection.includes(suite)));
    let fetch = || series.map(|&series| Kernel::fetch(&tools.cache, series)).collect::<Result<Vec<_>>>();
    progress("Building agsh");
    // Development dependencies change the features of the others, so building the tests later would build much twice.
    let build =
        || tools.checkout.command("cargo").arg("build").args(HOST_CRATES).args(unit.then_some("--all-targets")).run();
    let (kernels, ()) = both(fetch, build)?;

    // The tests on this machine mostly wait, so they run beside the guests.
    let on_this_machine = || {
        let unit = unit.then(|| Outcome::of("unit", |tally| unit_tests(&tools, tally)));
        let host = wanted(Part::Host) && selection.includes(HOST_SUITE);
        let host = host.then(|| Outcome::of("host", |tally| host_tests(&tools, &selection, tally)));
        Ok([unit, host])
    };
    let (here, guests) = both(on_this_machine, || Ok(all_guest_tests(&tools, &selection, &kernels)))?;
    let outcomes = here.into_iter().flatten().chain(guests);

    let mut total = Tally::default();
    println!();
    for Outcome { name, tally, time } in outcomes {
        let verdict = if tally.failed == 0 { "ok" } else { "FAILED" };
        println!("{name:<12} {verdict:<7} {tally} in {} s", time.as_secs());
        total += tally;
    }
    if total == Tally::default() {
        eprintln!("error: no test was selected");
    }
    println!("{total}");
    Ok(if total.failed == 0 && total.passed > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn unit_tests(tools: &Tools, tally: &mut Tally) -> Result<()> {
    let status = tools.checkout.command("cargo").args(["test", "--no-fail-fast"]).args(HOST_CRATES).stream(|line| {
        println!("{line}");
        tally.read_cargo(line);
    })?;
    ensure!(status.success(), "cargo test failed ({status})");
    Ok(())
}

fn host_tests(tools: &Tools, selection: &Selection, tally: &mut Tally) -> Result<()> {
    let mut pytest = tools.checkout.command(tools.venv()?.join("bin/python"));
    let status = pytest.args(selection.arguments(HOST_SUITE)).envs(tools.host_environment()?).stream(|line| {
        println!("[host] {line}");
        tally.read_pytest(line);
    })?;
    ensure!(status.code().is_some_and(|code| selection.accepts(code)), "pytest failed ({status})");
    Ok(())
}

fn all_guest_tests(tools: &Tools, selection: &Selection, kernels: &[Kernel]) -> Vec<Outcome> {
    let suites = GUEST_SUITES.iter().filter(|(suite, _)| selection.includes(suite));
    let queue: Vec<_> = suites.flat_map(|suite| kernels.iter().map(move |kernel| (suite, kernel))).collect();
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let processors = if cores >= 2 * kernels.len().min(GUESTS_AT_ONCE) { Processors::Two } else { Processors::One };
    let next = AtomicUsize::new(0);
    let work = || {
        let jobs = std::iter::from_fn(|| queue.get(next.fetch_add(1, Ordering::Relaxed)));
        jobs.map(|((suite, append), kernel)| guest_tests(tools, selection, kernel, processors, suite, append))
            .collect::<Vec<_>>()
    };
    let mut outcomes = Vec::new();
    thread::scope(|scope| {
        for worker in [(); GUESTS_AT_ONCE].map(|()| scope.spawn(work)) {
            outcomes.extend(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
    });
    outcomes.sort_by(|a, b| a.name.cmp(&b.name));
    outcomes
}

fn guest_tests(
    tools: &Tools,
    selection: &Selection,
    kernel: &Kernel,
    processors: Processors,
    suite: &str,
    append: &str,
) -> Outcome {
    let name = format!("{} {}", kernel.series, suite.trim_start_matches("tests/"));
    Outcome::of(&name, |tally| {
        let directory = Path::new(guest::REPO);
        let guest = Guest { tools, kernel, append, timeout: GUEST_TIMEOUT, processors, directory };
        let arguments: Vec<_> = selection.arguments(suite).into_iter().map(quote).collect();
        let setting = if selection.is_shared_out { "AGSH_SHARED_OUT=1 " } else { "" };
        let line = format!("{setting}{} {} -p no:cacheprovider", guest::PYTHON, arguments.join(" "));
        let status = guest.run(&line, |output| {
            for_each_line(output, |line| {
                println!("[{name}] {line}");
                tally.read_pytest(line);
            })
        })?;
        ensure!(selection.accepts(status.into()), "pytest failed (exit status: {status})");
        Ok(())
    })
}

/// The user's arguments for pytest. Paths are kept apart so that a guest's test never runs on this machine.
struct Selection<'a> {
    paths: Vec<&'a str>,
    options: Vec<&'a str>,
    /// Whether a test that is marked `one_kernel` is left to that kernel.
    is_shared_out: bool,
}

impl<'a> Selection<'a> {
    fn parse(arguments: &'a [String]) -> Result<Self> {
        let mut selection = Self { paths: Vec::new(), options: Vec::new(), is_shared_out: false };
        let mut previous = "";
        for argument in arguments {
            let path = Path::new(argument.trim_start_matches("./").split("::").next().unwrap_or_default());
            let is_path = path.iter().any(|part| part == "tests") || path.extension().is_some_and(|end| end == "py");
            if !is_path || argument.starts_with('-') || ["--deselect", "--ignore", "-k"].contains(&previous) {
                selection.options.push(argument);
            } else {
                let known =
                    path.starts_with(HOST_SUITE) || GUEST_SUITES.iter().any(|(suite, _)| path.starts_with(suite));
                ensure!(
                    known && !argument.contains("../"),
                    "{argument} must start with tests/host, tests/guest or tests/no_bpf"
                );
                selection.paths.push(argument.trim_start_matches("./"));
            }
            previous = argument;
        }
        Ok(selection)
    }

    fn paths_in(&self, suite: &'a str) -> Vec<&'a str> {
        if self.paths.is_empty() {
            return vec![suite];
        }
        self.paths.iter().copied().filter(|path| Path::new(path).starts_with(suite)).collect()
    }

    fn includes(&self, suite: &'a str) -> bool {
        !self.paths_in(suite).is_empty()
    }

    /// The interpreter's arguments for one suite.
    fn arguments(&self, suite: &'a str) -> Vec<&'a str> {
        [&["-m", "pytest", "--color=no"], self.paths_in(suite).as_slice(), &self.options].concat()
    }

    /// A filter may leave a suite with nothing to run. Without one, an empty suite is broken.
    fn accepts(&self, status: i32) -> bool {
        status == 0 || (status == NO_TESTS && !self.options.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<String> {
        line.split_whitespace().map(str::to_owned).collect()
    }

    #[test]
    fn a_path_goes_only_to_its_own_suite() {
        let arguments = words("-x ./tests/guest/test_a.py::test_b --deselect tests/host/test_c.py");
        let selection = Selection::parse(&arguments).unwrap();
        assert!(!selection.includes(HOST_SUITE) && !selection.includes("tests/no_bpf"));
        assert_eq!(
            selection.arguments("tests/guest").join(" "),
            "-m pytest --color=no tests/guest/test_a.py::test_b -x --deselect tests/host/test_c.py"
        );
    }

    #[test]
    fn a_path_that_could_run_guest_tests_on_the_host_is_refused() {
        for path in ["tests", "tests/", "tests/host/../guest", "/src/agsh/tests/guest", "test_a.py"] {
            assert!(Selection::parse(&words(path)).is_err(), "{path}");
        }
        assert!(Selection::parse(&words("tests/host")).unwrap().includes(HOST_SUITE));
    }

    #[test]
    fn an_empty_suite_passes_only_under_a_filter() {
        assert!(Selection::parse(&words("-k rename")).unwrap().accepts(NO_TESTS));
        assert!(!Selection::parse(&[]).unwrap().accepts(NO_TESTS));
    }
}
