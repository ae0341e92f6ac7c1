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

/// Stored launches hold a plan as JSON. Its fields, and those of the types in it, must keep their serialized names, and
/// a new field needs a default.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub path: PathBuf,
    pub(crate) roles: Vec<String>,
    pub(crate) manifest: Option<PathBuf>,
    pub(crate) budget: Limits,
    /// How many runs may be live at once.
    pub(crate) parallel: usize,
    pub(crate) tasks: Vec<Task>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Task {
    pub(crate) name: String,
    pub(crate) roles: Vec<String>,
    /// The name and the text of the task's manifest file.
    pub(crate) manifest: Option<(String, String)>,
    pub(crate) workspace: PathBuf,
    pub(crate) scope: BTreeMap<String, String>,
    /// The prompt for the agent loop. If it is `None`, the task runs `command`.
    pub(crate) prompt: Option<String>,
    pub(crate) command: Vec<String>,
    /// The tasks that must succeed first, as indexes into [`Plan::tasks`].
    pub(crate) after: Vec<usize>,
    pub(crate) items: Items,
}

/// The task's `for_each` list. The task runs once for each item.
#[derive(Serialize, Deserialize)]
pub(crate) enum Items {
    None,
    Listed(Vec<String>),
    /// The lines of output of the task with this index.
    LinesOf(usize),
}

impl Plan {
    /// Serializes the plan as the argument of `agsh internal plan`.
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
    /// Returns the number of runs that is known in advance. It is 0 if the list comes from another task's output.
    pub(crate) fn known_runs(&self) -> usize {
        match &self.items {
            Items::None => 1,
            Items::Listed(items) => items.len(),
            Items::LinesOf(_) => 0,
        }
    }
}
