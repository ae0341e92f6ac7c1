//! `agsh init`: writes a starter manifest, with roles chosen by the files in the project.

use std::io::{ErrorKind, Write as _};
use std::path::PathBuf;
use std::process::ExitCode;

use agsh_base::error::describe;
use agsh_base::{output, text};
use agsh_policy::Source;
use agsh_project::starter::{self, FILE_NAME};
use agsh_project::trust;
use anyhow::{Context as _, bail, ensure};

use crate::commands::outcome;
use crate::flags::PolicyFlags;

#[derive(clap::Args)]
pub struct Args {
    /// The project's directory.
    #[arg(long, value_name = "DIR", default_value = ".")]
    workspace: PathBuf,
}

pub fn run(args: Args) -> ExitCode {
    outcome::report(init(args))
}

fn init(Args { workspace }: Args) -> anyhow::Result<String> {
    ensure!(workspace.is_dir(), "{} is not a directory", text::from_os(&workspace));
    let config = PolicyFlags::default().become_user()?.config;
    let roles = starter::roles_for(&workspace);
    let manifest = starter::manifest(&roles);
    let path = workspace.join(FILE_NAME);
    let name = text::from_os(path.strip_prefix(".").unwrap_or(&path));
    match std::fs::File::create_new(&path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{name} exists; edit it, or move it away first")
        }
        file => {
            file.and_then(|mut file| file.write_all(manifest.as_bytes())).context(format!("cannot write {name}"))?;
        }
    }
    let mut written = Source::new(name.clone(), &manifest);
    written.path = Some(std::path::absolute(path)?);
    if let Err(error) = trust::add(&config, &written) {
        output::print_error(&format!("warning: cannot note that you trust it: {}", describe(error.as_ref())));
    }
    Ok(format!(
        "Wrote {}, which extends {}. In that directory, start an agent such as `agsh claude`, or:\n  \
         agsh run --manifest {FILE_NAME} -- bash",
        text::printable(&name),
        roles.join(", ")
    ))
}
