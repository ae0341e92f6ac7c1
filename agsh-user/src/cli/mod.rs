//! The command line, with a file for each command.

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
enum Command {}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    match Cli::parse().command {}
}
