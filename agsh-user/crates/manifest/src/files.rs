//! The request to seal a manifest, and the parsed files that it names.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use agsh_base::home::Home;
use agsh_policy::error::Error;
use agsh_policy::{Body, Limits, Observing, Roles, Source};

/// In the `env.set` of a file that detects `caches`, the directory that lasts between the project's runs.
pub const CACHE_VARIABLE: &str = "${cache}";

/// What a manifest is sealed from.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub manifest: Option<&'a Source>,
    /// Additional roles, which are treated as if the manifest listed them in `extends`.
    pub roles: &'a [String],
    pub workspace: &'a Path,
    /// The directory that `~` expands to.
    pub tilde: &'a Path,
    /// The home directory in the user's account entry. The floor protects it even if `tilde` is another directory.
    pub user_home: &'a Path,
    /// Other files that determined these inputs, such as a task file. Like the manifest, they are read-only to the run.
    pub chosen_by: &'a [PathBuf],
}

pub struct Files {
    /// Each comes after those that it extends.
    pub roles: Vec<(Source, Body)>,
    pub manifest: Option<(Source, Body)>,
    /// Whether the run will only observe these files' rules. It then needs guards where they would have denied.
    pub observing: Option<Observing>,
}

impl Files {
    pub fn load(request: &Request, home: &Home) -> Result<Self, Error> {
        let mut roles = Roles::default();
        let manifest = match request.manifest {
            Some(source) => Some((source.clone(), source.manifest()?)),
            None => None,
        };
        if let Some((source, body)) = &manifest {
            roles.add_extended(source, body, home)?;
        }
        for name in request.roles {
            roles.add(name, home, &Error::Invalid)?;
        }
        Ok(Self { roles: roles.files, manifest, observing: None })
    }

    pub fn bodies(&self) -> impl Iterator<Item = &Body> {
        self.roles.iter().chain(&self.manifest).map(|(_, body)| body)
    }

    /// Returns each local server's name, with the files that give it its rights: its tables, each after its roles.
    pub fn of_servers(&self, home: &Home) -> Result<BTreeMap<&str, Roles>, Error> {
        let mut servers = BTreeMap::<&str, Roles>::new();
        for (source, body) in self.roles.iter().chain(&self.manifest) {
            for (spec, rights) in &body.servers {
                let roles = servers.entry(&spec.name).or_default();
                roles.add_extended(source, rights, home)?;
                roles.files.push((source.clone(), rights.clone()));
            }
        }
        Ok(servers)
    }

    /// The strictest limit of the roles applies, unless the manifest sets its own.
    pub(crate) fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        for (_, role) in &self.roles {
            limits.cap(&role.limits);
        }
        if let Some((_, body)) = &self.manifest {
            limits.overlay(&body.limits);
        }
        limits
    }
}
