//! Runs suites of pytest in guests, a few at a time, and sums up how they went.

use std::path::Path;
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::guest::{self, Guest, Processors};
use crate::kernel::{Kernel, Series};
use crate::process::{for_each_line, progress, quote};
use crate::selection::{GUEST_SUITE, NO_BPF_SUITE, Selection};
use crate::setup::Tools;
use crate::tally::Tally;

/// One for each core of a small machine.
const GUESTS_AT_ONCE: usize = 2;
/// Only a hang takes this long, even on a busy machine.
const GUEST_TIMEOUT: Duration = Duration::from_mins(40);

/// With full preemption a hook can be interrupted halfway, even on one processor.
const PREEMPTIBLE: &str = "preempt=full";
/// As Ubuntu 24.04 boots.
pub const WITHOUT_BPF: &str = "lsm=landlock,lockdown,yama,integrity,apparmor preempt=voluntary";
/// From here on, x86-64 has only the preemption models `full` and `lazy`.
pub const ALWAYS_PREEMPTIBLE: Series = Series::Numbered(7, 0);

/// One guest, and what is tested in it.
pub struct Boot<'a> {
    pub name: String,
    pub kernel: &'a Kernel,
    /// More for the kernel's command line.
    pub append: String,
    pub suite: &'static str,
    /// More for pytest.
    pub options: Vec<&'static str>,
}

impl<'a> Boot<'a> {
    pub fn with_bpf(kernel: &'a Kernel, options: &[&'static str]) -> Self {
        let name = format!("{} guest", kernel.name());
        Self { name, kernel, append: PREEMPTIBLE.into(), suite: GUEST_SUITE, options: options.into() }
    }

    pub fn without_bpf(kernel: &'a Kernel) -> Self {
        let name = format!("{} no_bpf", kernel.name());
        let boot = Self { name, kernel, append: WITHOUT_BPF.into(), suite: NO_BPF_SUITE, options: Vec::new() };
        if kernel.series < ALWAYS_PREEMPTIBLE { boot } else { boot.only_refusal() }
    }

    /// For a guest without `bpf` that is preemptible from the start, where all that agsh can do is refuse.
    pub fn only_refusal(mut self) -> Self {
        self.append = format!("{} {PREEMPTIBLE}", self.append);
        self.options.push("--deselect=tests/no_bpf/test_security_functions.py");
        self
    }

    fn run(&self, tools: &Tools, selection: &Selection, processors: Processors) -> Outcome {
        let Self { name, kernel, append, .. } = self;
        Outcome::of(name, |tally| {
            let directory = Path::new(guest::REPO);
            let guest = Guest { tools, kernel, append, timeout: GUEST_TIMEOUT, processors, directory };
            let arguments = selection.arguments(self.suite).into_iter().chain(self.options.iter().copied());
            let arguments: Vec<_> = arguments.map(quote).collect();
            let line = format!("{} {} -p no:cacheprovider", guest::PYTHON, arguments.join(" "));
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
}

/// Boots those that have a selected test, in their order.
pub fn run_all(tools: &Tools, selection: &Selection, boots: &[Boot]) -> Vec<Outcome> {
    let queue: Vec<_> = boots.iter().filter(|boot| selection.includes(boot.suite)).collect();
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let processors = if cores >= 2 * queue.len().min(GUESTS_AT_ONCE) { Processors::Two } else { Processors::One };
    let next = AtomicUsize::new(0);
    let work = || {
        let boots = std::iter::from_fn(|| queue.get(next.fetch_add(1, Ordering::Relaxed)));
        boots.map(|boot| boot.run(tools, selection, processors)).collect::<Vec<_>>()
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

/// How one suite went.
pub struct Outcome {
    name: String,
    tally: Tally,
    time: Duration,
}

impl Outcome {
    /// Runs a suite that counts its tests as it goes. One that breaks without a failed test counts as one.
    pub fn of(name: &str, suite: impl FnOnce(&mut Tally) -> Result<()>) -> Self {
        progress(format_args!("Testing: {name}"));
        let (start, mut tally) = (Instant::now(), Tally::default());
        if let Err(error) = suite(&mut tally) {
            eprintln!("[{name}] error: {error:#}");
            tally.failed = tally.failed.max(1);
        }
        Self { name: name.to_owned(), tally, time: start.elapsed() }
    }
}

/// Prints a line for each suite, and then the total.
pub fn report(outcomes: impl IntoIterator<Item = Outcome>) -> ExitCode {
    let mut total = Tally::default();
    println!();
    for Outcome { name, tally, time } in outcomes {
        let verdict = if tally.failed == 0 { "ok" } else { "FAILED" };
        println!("{name:<24} {verdict:<7} {tally} in {} s", time.as_secs());
        total += tally;
    }
    if total == Tally::default() {
        eprintln!("error: no test was selected");
    }
    println!("{total}");
    if total.failed == 0 && total.passed > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
