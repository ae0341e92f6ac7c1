//! `agsh init`: writes a starter manifest, with roles chosen by the files in the project.

use std::io::{ErrorKind, IsTerminal as _, Write as _, stdin};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use agsh_base::error::describe;
use agsh_base::{output, text};
use agsh_policy::Source;
use agsh_project::starter::{self, FILE_NAME};
use agsh_project::{mcp_json, trust};
use anyhow::{Context as _, bail, ensure};

use crate::commands::outcome;
use crate::flags::PolicyFlags;

#[derive(clap::Args)]
pub struct Args {
    /// The project's directory.
    #[arg(long, value_name = "DIR", default_value = ".")]
    workspace: PathBuf,
    /// Add the servers of the project's .mcp.json without asking.
    #[arg(long)]
    import_mcp: bool,
}

pub fn run(args: Args) -> ExitCode {
    outcome::report(init(args))
}

fn init(Args { workspace, import_mcp }: Args) -> anyhow::Result<String> {
    ensure!(workspace.is_dir(), "{} is not a directory", text::from_os(&workspace));
    let config = PolicyFlags::default().become_user()?.config;
    let roles = starter::roles_for(&workspace);

    let path = workspace.join(FILE_NAME);
    let name = text::from_os(path.strip_prefix(".").unwrap_or(&path));
    let tables = if path.exists() { String::new() } else { servers(&workspace.join(mcp_json::FILE_NAME), import_mcp)? };
    let manifest = starter::manifest(&roles) + &tables;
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

/// Returns the tables for the servers in the file at `path`, if the user wants them. It may have come with a clone.
fn servers(path: &Path, is_wanted: bool) -> anyhow::Result<String> {
    let name = mcp_json::FILE_NAME;
    let import = match mcp_json::read(path).with_context(|| format!("cannot import {name}")) {
        Err(error) if !is_wanted => {
            if path.exists() {
                output::report(&error);
            }
            return Ok(String::new());
        }
        import => import?,
    };
    if !is_wanted {
        if import.servers.is_empty() {
            return Ok(String::new());
        }
        eprintln!(
            "{name} has servers that agsh can run, each in a sandbox that may read this project:\n  {}",
            import.servers.join("\n  ")
        );
        if !stdin().is_terminal() {
            eprintln!("To add them, remove {FILE_NAME} and run: agsh init --import-mcp");
            return Ok(String::new());
        }
        if !output::confirm("Add them?")? {
            return Ok(String::new());
        }
    }
    for note in &import.notes {
        output::print_error(note);
    }
    if !import.servers.is_empty() {
        output::print_error(&format!(
            "remove the imported servers from {name}, or your client will still start them itself"
        ));
    }
    Ok(import.tables)
}
