//! The commands that need no gRPC client of their own: their flags and entry points.

pub mod check;
pub mod doctor;
pub mod init;
pub mod named_agent;
pub mod plan;
pub mod run;
pub mod trust;
pub mod why;

use std::io::Write as _;
use std::process::ExitCode;

/// Prints what a command has done, or why it failed.
fn report(outcome: anyhow::Result<String>) -> ExitCode {
    match outcome {
        Ok(done) => {
            let _ = writeln!(std::io::stdout(), "{done}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            agsh_base::output::report(&error);
            ExitCode::FAILURE
        }
    }
}
