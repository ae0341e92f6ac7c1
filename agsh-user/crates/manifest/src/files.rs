//! The parsed files from which a manifest is sealed.

use agsh_base::home::Home;
use agsh_policy::error::Error;
use agsh_policy::{Body, Limits, Roles, Source};

use crate::seal::Request;

/// In the `env.set` of a file that detects `caches`, the directory that lasts between the project's runs.
pub const CACHE_VARIABLE: &str = "${cache}";

pub struct Files {
    /// Each comes after those that it extends.
    pub roles: Vec<(Source, Body)>,
    pub manifest: Option<(Source, Body)>,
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
        Ok(Self { roles: roles.files, manifest })
    }

    pub fn bodies(&self) -> impl Iterator<Item = &Body> {
        self.roles.iter().chain(&self.manifest).map(|(_, body)| body)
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
