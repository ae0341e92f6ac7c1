//! `agsh init`: writes a starter manifest, with roles chosen by the files in the project.

use std::io::{ErrorKind, Write as _};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use agsh_base::error::describe;
use agsh_base::{output, text};
use anyhow::{Context as _, bail, ensure};

const FILE_NAME: &str = "agsh.toml";
/// Each add-on role, with the files whose presence shows that a project needs it.
const ROLE_MARKERS: [(&str, &[&str]); 3] = [
    ("python", &["pyproject.toml", "setup.py", "setup.cfg", "requirements.txt", "Pipfile"]),
    ("node", &["package.json"]),
    ("rust", &["Cargo.toml"]),
];
/// How many top-level entries of the workspace are searched for subprojects.
const MAX_ENTRIES: usize = 1000;

const RULES: &str = r#"
[fs]
# read = ["/srv/docs"]
# deny = ["private"]

[net]
# listen = ["localhost:3000"]
# connect = ["localhost:5432"]

[limits]
# memory = "4GiB"
# wall_time = "1h"
"#;

#[derive(clap::Args)]
pub struct Args {
    /// The project's directory.
    #[arg(long, value_name = "DIR", default_value = ".")]
    workspace: PathBuf,
}

#[expect(clippy::needless_pass_by_value, reason = "every command has this signature")]
pub fn run(args: Args) -> ExitCode {
    match init(&args.workspace) {
        Ok(report) => {
            let _ = writeln!(std::io::stdout(), "{report}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            output::print_error(&describe(error.as_ref()));
            ExitCode::FAILURE
        }
    }
}

fn init(workspace: &Path) -> anyhow::Result<String> {
    ensure!(workspace.is_dir(), "{} is not a directory", text::from_os(workspace));
    let roles = roles_for(workspace);
    let manifest = format!(
        "# What a run may do in this project. Try a rule with: agsh why --manifest {FILE_NAME} read PATH\n\
         version = 1\nextends = {roles:?}\n{RULES}"
    );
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
    Ok(format!(
        "Wrote {}, which extends {}. In that directory, start with:\n  agsh run --manifest {FILE_NAME} -- bash",
        text::printable(&name),
        roles.join(", ")
    ))
}

fn roles_for(workspace: &Path) -> Vec<&'static str> {
    let entries = std::fs::read_dir(workspace).into_iter().flatten().flatten().take(MAX_ENTRIES);
    let parts = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let dirs: Vec<PathBuf> = parts.map(|entry| entry.path()).chain([workspace.into()]).collect();
    let found = |file: &&str| dirs.iter().any(|dir| dir.join(file).is_file());
    let add_ons = ROLE_MARKERS.into_iter().filter(|(_, files)| files.iter().any(found)).map(|(role, _)| role);
    std::iter::once("engineer").chain(add_ons).collect()
}
