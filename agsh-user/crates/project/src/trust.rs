//! The manifests that a user has accepted. A project's `agsh.toml` may have come with a clone, so an agent's command
//! uses it only if its text is one that the user trusts at that path.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use agsh_base::hash::sha256_hex;
use agsh_base::{atomic_file, text};
use agsh_policy::Source;
use anyhow::{Context as _, ensure};

use crate::state::StateDirectory;

const FORMAT: u32 = 1;
const MAX_MANIFESTS: usize = 4096;

/// The hash of each manifest's text, by its path.
type Trusted = BTreeMap<String, String>;

fn store(config: &Path) -> PathBuf {
    config.join("trusted-manifests.json")
}

/// Returns the manifest's path with the links above it resolved. A link at its own name is not followed, so that one
/// project cannot borrow the trust in another's manifest.
fn key(manifest: &Source) -> anyhow::Result<String> {
    let path = manifest.path.as_deref().context("only a regular file can be trusted")?;
    let directory = path.parent().unwrap_or(path).canonicalize()?;
    Ok(text::from_os(directory.join(path.file_name().unwrap_or_default())))
}

pub fn is_trusted(config: &Path, manifest: &Source) -> anyhow::Result<bool> {
    if !store(config).exists() {
        return Ok(false);
    }
    let trusted: Trusted = atomic_file::load(&store(config), FORMAT)?;
    Ok(trusted.get(&key(manifest)?) == Some(&sha256_hex(manifest.text())))
}

/// Trusts this text of the manifest, in place of any earlier one.
pub fn add(config: &Path, manifest: &Source) -> anyhow::Result<()> {
    let _lock = StateDirectory::open(config).with_context(|| format!("cannot open {}", config.display()))?;
    let mut trusted: Trusted = atomic_file::load(&store(config), FORMAT)?;
    if trusted.len() >= MAX_MANIFESTS {
        trusted.retain(|path, _| Path::new(path).exists());
    }
    trusted.insert(key(manifest)?, sha256_hex(manifest.text()));
    ensure!(
        trusted.len() <= MAX_MANIFESTS,
        "you can trust {MAX_MANIFESTS} manifests; delete some that you no longer use"
    );
    Ok(atomic_file::store(&store(config), FORMAT, &trusted)?)
}
