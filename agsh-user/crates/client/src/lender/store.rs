//! The commands that give a user's secrets. They are kept in the user's own configuration directory, so that nobody
//! who controls the broker, or who holds one of the user's tokens, can have a program run as the user.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use agsh_api::proto;
use agsh_base::atomic_file;
use agsh_project::StateDirectory;
use anyhow::{Context as _, ensure};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
/// Half of what a run can be lent.
const MAX_COMMANDS: usize = 32;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SecretCommand {
    /// Where and how the secret is sent.
    pub secret: proto::Secret,
    /// A line for `sh -c`, which prints the value.
    pub command: String,
    /// The user's `PATH` when the command was set, since a trigger's run is started with none.
    pub path: String,
    pub set_unix_nano: i64,
}

fn file(directory: &Path) -> PathBuf {
    directory.join("secret-commands.json")
}

pub(crate) fn load(directory: &Path) -> anyhow::Result<BTreeMap<String, SecretCommand>> {
    // A user with no home, or with one that they cannot enter, has no commands.
    if !file(directory).exists() {
        return Ok(BTreeMap::new());
    }
    Ok(atomic_file::load(&file(directory), FORMAT)?)
}

/// Stores the command for the secret `name`, or removes it. Returns whether there was one before.
pub(crate) fn put(directory: &Path, name: &str, command: Option<SecretCommand>) -> anyhow::Result<bool> {
    if command.is_none() && !load(directory)?.contains_key(name) {
        return Ok(false);
    }
    let _lock = StateDirectory::open(directory).with_context(|| format!("cannot open {}", directory.display()))?;
    let mut commands = load(directory)?;
    let previous = match command {
        Some(command) => commands.insert(name.into(), command),
        None => commands.remove(name),
    };
    ensure!(commands.len() <= MAX_COMMANDS, "{MAX_COMMANDS} secrets may come from commands; remove one first");
    atomic_file::store(&file(directory), FORMAT, &commands)?;
    Ok(previous.is_some())
}
