//! `agsh trust`: accepts a project's manifest as it is now, for commands such as `agsh claude`.

use std::path::PathBuf;
use std::process::ExitCode;

use agsh_policy::Source;
use agsh_project::starter::FILE_NAME;
use agsh_project::trust;

use crate::commands::outcome;
use crate::flags::PolicyFlags;

#[derive(clap::Args)]
pub struct Args {
    /// The project's directory.
    #[arg(long, value_name = "DIR", default_value = ".")]
    workspace: PathBuf,
}

pub fn run(args: Args) -> ExitCode {
    outcome::report(accept(args))
}

fn accept(Args { workspace }: Args) -> anyhow::Result<String> {
    let config = PolicyFlags::default().become_user()?.config;
    let path = workspace.join(FILE_NAME);
    let manifest = Source::read(path.strip_prefix(".").unwrap_or(&path))?;
    manifest.manifest()?;
    trust::add(&config, &manifest)?;
    Ok(format!("Agents now run under {}, until it changes.", manifest.name()))
}
