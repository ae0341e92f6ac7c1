//! The loops that the benchmarks time. Each prints nanoseconds for one repetition, and fails if the work did.
#![expect(unreachable_pub, reason = "a program exports nothing")]

mod mcp;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use landlock::{ABI, Access as _, AccessFs, Ruleset, RulesetAttr as _, RulesetCreatedAttr as _, RulesetStatus};
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

#[derive(Parser)]
enum Loop {
    /// Open each file for reading and close it
    Opens {
        /// Do that under Landlock, with a rule for this directory
        #[arg(long)]
        landlock: Option<PathBuf>,
        times: u32,
        files: Vec<PathBuf>,
    },
    /// Start a command and wait for it, again and again without a pause
    Repeat {
        times: u32,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    /// Have an MCP server on stdio read a file
    Mcp {
        times: u32,
        tool: String,
        file: PathBuf,
        #[arg(last = true)]
        server: Vec<OsString>,
    },
}

fn main() -> Result<()> {
    match Loop::parse() {
        Loop::Opens { landlock, times, files } => {
            landlock.map(|directory| restrict_to(&directory)).transpose()?;
            for file in files {
                let once = || Ok(open(&file, OFlag::O_RDONLY, Mode::empty()).map(drop)?);
                // 6.1 frees closed files later and in batches, which a short round could miss.
                report(best(3, || mean(times, once))?);
            }
        }
        Loop::Repeat { times, command: words } => {
            let once = || {
                let status = command(&words).stdout(Stdio::null()).status()?;
                ensure!(status.success(), "{words:?} failed: {status}");
                Ok(())
            };
            once()?;
            report(mean(times, once)?);
        }
        Loop::Mcp { times, tool, file, server } => report(mcp::read(times, &tool, &file, command(&server))?),
    }
    Ok(())
}

fn report(time: Duration) {
    println!("{}", time.as_nanos());
}

fn command(words: &[OsString]) -> Command {
    let mut command = Command::new(words.first().cloned().unwrap_or_default());
    command.args(words.iter().skip(1)).stdin(Stdio::null());
    command
}

fn mean(times: u32, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    (0..times).try_for_each(|_| work())?;
    Ok(start.elapsed() / times)
}

/// The other rounds had more of the machine's own work in them.
fn best(rounds: u32, mut round: impl FnMut() -> Result<Duration>) -> Result<Duration> {
    (0..rounds).try_fold(Duration::MAX, |least, _| Ok(least.min(round()?)))
}

fn restrict_to(directory: &Path) -> Result<()> {
    // The oldest that both kernels have in full.
    let rights = AccessFs::from_all(ABI::V2);
    let rules = Ruleset::default().handle_access(rights)?.create()?;
    let status = rules.add_rules(landlock::path_beneath_rules([directory], rights))?.restrict_self()?;
    ensure!(status.ruleset == RulesetStatus::FullyEnforced, "this kernel does not enforce Landlock");
    Ok(())
}
