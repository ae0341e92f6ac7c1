//! `agsh completions` and `agsh man-pages`, which are both generated from the definition of the command line.

use std::path::PathBuf;
use std::process::ExitCode;

use agsh_base::output;
use anyhow::Context as _;

use crate::connection;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Print a shell's completions for agsh.
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for each command into a directory.
    ManPages { directory: PathBuf },
}

/// `cli` is the definition of the whole command line.
pub(crate) fn run(command: Command, mut cli: clap::Command) -> ExitCode {
    connection::execute(async {
        match command {
            Command::Completions { shell } => {
                // Generate into a buffer, because the generator panics if the reader closes the pipe.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut cli, "agsh", &mut script);
                output::print(&mut std::io::stdout(), String::from_utf8(script)?.trim_end())?;
            }
            Command::ManPages { directory } => std::fs::create_dir_all(&directory)
                .and_then(|()| clap_mangen::generate_to(cli, &directory))
                .with_context(|| format!("cannot write to {}", directory.display()))?,
        }
        Ok(ExitCode::SUCCESS)
    })
}
