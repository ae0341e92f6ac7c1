//! The command line, with a file for each command.

mod audit;
mod check;
mod client;
mod flags;
mod init;
mod kill;
mod ps;
mod why;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A shell for AI agents: the kernel holds every process of a run to its manifest.
#[derive(Parser)]
#[command(name = "agsh", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a starting manifest for this project.
    Init(init::Args),
    /// Validate a manifest.
    Check(check::Args),
    /// Explain whether a manifest allows something. Exits with 0 if it does, 1 if not, and 2 on an error.
    Why(why::Args),
    /// List live runs.
    Ps(ps::Args),
    /// End a run and all its processes.
    Kill(kill::Args),
    /// Read and check the log.
    Audit(audit::Args),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    match Cli::parse().command {
        Command::Init(args) => init::run(args),
        Command::Check(args) => check::run(args),
        Command::Why(args) => why::run(args),
        Command::Ps(args) => ps::run(args),
        Command::Kill(args) => kill::run(args),
        Command::Audit(args) => audit::run(args),
    }
}
