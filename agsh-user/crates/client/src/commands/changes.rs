//! `agsh changes`: lists what a run has changed, or prints that as a patch.

use std::io::{ErrorKind, IsTerminal as _, Write as _, stdout};
use std::process::ExitCode;

use agsh_base::exit_code::FAILED;
use agsh_base::output::{self, print_error};
use agsh_base::text;
use agsh_changes::state::State;
use agsh_changes::{patch, report};
use anyhow::Context as _;

use crate::changes::listing::Listing;
use crate::changes::record::{Record, RunChoice};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The run's id [default: the latest run in this workspace].
    run: Option<String>,
    #[command(flatten)]
    choice: RunChoice,
    /// Print a diff that `git apply` takes.
    #[arg(long, conflicts_with = "json")]
    patch: bool,
    /// Print the list as JSON.
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> ExitCode {
    show(args).unwrap_or_else(|error| {
        output::report(&error);
        ExitCode::from(FAILED)
    })
}

fn show(args: &Args) -> anyhow::Result<ExitCode> {
    let record = args.choice.open(args.run.as_deref())?;
    if let Some(error) = &record.log_error {
        print_error(&format!(
            "warning: each change is put down to the call that was running, and no hosts are known: {error}"
        ));
    }
    if args.patch {
        return print_patch(&record);
    }
    let listing = Listing::of(&record);
    output::print(&mut stdout(), &if args.json { output::json(&listing)? } else { listing.to_text(&record.name()) })?;
    Ok(ExitCode::SUCCESS)
}

/// Exits with 1 if the patch lacks a file.
fn print_patch(Record { store, history, run, .. }: &Record) -> anyhow::Result<ExitCode> {
    let scope = &history.header.scope;
    let is_terminal = stdout().is_terminal();
    let mut status = ExitCode::SUCCESS;
    for net in report::net_changes(history, run).iter().filter(|net| scope.git_dir_of(net.path).is_none()) {
        if let (State::NotKept { why, .. }, _) | (_, State::NotKept { why, .. }) = (net.before, net.after) {
            print_error(&format!("the patch lacks {} ({why})", text::from_os(scope.relative(net.path))));
            status = ExitCode::FAILURE;
            continue;
        }
        let mut bytes = patch::file_patch(store, net.path.strip_prefix(&scope.top)?, net.before, net.after)?;
        if is_terminal {
            bytes = patch::displayed(&bytes).into_iter().flat_map(|line| (line + "\n").into_bytes()).collect();
        }
        match stdout().write_all(&bytes) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
            written => written.context("cannot write the patch")?,
        }
    }
    Ok(status)
}
