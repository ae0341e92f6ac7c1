//! Ends a command whose whole output is one message.

use std::io::Write as _;
use std::process::ExitCode;

/// Prints what a command has done, or why it failed.
pub(super) fn report(outcome: anyhow::Result<String>) -> ExitCode {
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
