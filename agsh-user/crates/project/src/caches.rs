//! `detect = ["caches"]`: a directory for package managers' caches that lasts between a project's runs. It is never the
//! user's own cache, from which they would later install outside the sandbox.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Context as _;

use crate::project::Project;
use crate::rules::Rules;
use crate::state::StateDirectory;

pub fn rules(cache: &Path) -> Rules {
    Rules { write: [cache.into()].into(), exec: [cache.into()].into(), ..Rules::default() }
}

/// Creates the directory, with `files` in it.
pub fn prepare(project: &Project, files: &BTreeMap<String, String>) -> anyhow::Result<()> {
    let cache = project.cache()?;
    let prepare = || {
        let directory = StateDirectory::open(&cache)?;
        // cargo keeps its settings in the directory of its cache.
        let cargo = project.directory("CARGO_HOME").unwrap_or_else(|| project.home.join(".cargo"));
        for name in ["config", "config.toml"] {
            if cargo.join(name).exists() {
                directory.link(&format!("cargo/{name}"), &cargo.join(name))?;
            }
        }
        files.iter().try_for_each(|(name, text)| directory.write(name, text))
    };
    prepare().with_context(|| format!("cannot prepare {}", cache.display()))
}
