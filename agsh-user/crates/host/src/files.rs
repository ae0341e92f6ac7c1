//! Validates the files of a host's policy without starting a run.

use std::path::{Path, PathBuf};

use agsh_base::home::Home;
use agsh_policy::error::Error;
use agsh_policy::{Author, List, PathVariables, Roles, Source, resolve_layers, validate};

use crate::policy::Host;

/// Returns each file that exists of `host.toml` and the roles.
pub fn list(home: &Home) -> Vec<PathBuf> {
    let host = Some(home.host_policy()).filter(|path| path.symlink_metadata().is_ok());
    host.into_iter().chain(Roles::files(home)).collect()
}

/// Validates one of the files that [`list`] returns.
pub fn check(home: &Home, path: &Path) -> Result<(), Error> {
    if path == home.host_policy() {
        return check_host(home, path);
    }
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    let mut roles = Roles::default();
    roles.add(&name, home, &|problem| Error::Invalid(format!("{}: {problem}", path.display())))?;
    let places = PathVariables { git_dir: Some(Path::new("/nonexistent/.git")), ..PathVariables::placeholders() };
    let mut lists = Vec::new();
    for (source, body) in &roles.files {
        lists.extend(List::all_in(source, body, Author::Manifest, &places)?);
        for other in body.engine.as_deref().into_iter().chain(body.servers.iter().map(|(_, rights)| rights)) {
            List::all_in(source, other, Author::Manifest, &places)?;
        }
    }
    resolve_layers(&roles.files, &places)?;
    validate::check_size(&lists)
}

/// Validates the file at `path` as a `host.toml`.
pub fn check_host(home: &Home, path: &Path) -> Result<(), Error> {
    let host = Host::with_file(home, Some(Source::read(path)?))?;
    validate::check_size(&host.floor(&PathVariables::placeholders(), home)?)?;
    match &host.egress.ca_file {
        Some(file) => file.metadata().map(drop).map_err(|cause| Error::unreadable(file, cause)),
        None => Ok(()),
    }
}
