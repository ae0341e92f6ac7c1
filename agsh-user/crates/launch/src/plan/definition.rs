//! A plan and its tasks, as plain data.

use std::collections::BTreeMap;
use std::path::PathBuf;

use agsh_policy::Limits;
use anyhow::{Context as _, ensure};
use serde::{Deserialize, Serialize};

/// The most runs in one plan. The output of each run is held in memory until the plan ends.
pub(crate) const MAX_RUNS: usize = 256;
/// The size of a plan as JSON. It is passed as one command-line argument, which the kernel limits to 128 KiB.
const MAX_BYTES: usize = 120 << 10;
/// The placeholder that is replaced with each item of a task's `for_each` list.
pub(crate) const ITEM: &str = "${item}";

/// Warrants store it, so it and its parts may only gain fields that have a default.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub path: PathBuf,
    pub(crate) roles: Vec<String>,
    pub(crate) manifest: Option<PathBuf>,
    pub(crate) budget: Limits,
    pub(crate) parallel: usize,
    pub(crate) tasks: Vec<Task>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Task {
    pub(crate) name: String,
    pub(crate) roles: Vec<String>,
    /// Its name and its text.
    pub(crate) manifest: Option<(String, String)>,
    pub(crate) workspace: PathBuf,
    pub(crate) scope: BTreeMap<String, String>,
    /// A prompt, or else a command.
    pub(crate) prompt: Option<String>,
    pub(crate) command: Vec<String>,
    /// Places in the plan's list.
    pub(crate) after: Vec<usize>,
    pub(crate) items: Items,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Items {
    None,
    Listed(Vec<String>),
    /// The lines that the task at this place writes.
    LinesOf(usize),
}

impl Plan {
    pub(crate) fn to_argument(&self) -> anyhow::Result<String> {
        let json = serde_json::to_string(self).context("cannot pass the plan on")?;
        ensure!(
            json.len() <= MAX_BYTES,
            "the plan and its tasks' manifests are over {} KiB; use roles",
            MAX_BYTES >> 10
        );
        Ok(json)
    }
}

impl Task {
    /// How many runs it has, as far as the file says.
    pub(crate) fn known_runs(&self) -> usize {
        match &self.items {
            Items::None => 1,
            Items::Listed(items) => items.len(),
            Items::LinesOf(_) => 0,
        }
    }
}
