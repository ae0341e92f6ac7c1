//! Remembers what each package manager and its registries answered, since asking takes seconds. It holds no token.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::os::unix::fs::MetadataExt as _;
use std::time::{Duration, SystemTime};

use agsh_base::atomic_file;
use agsh_base::hash::sha256_hex;
use anyhow::ensure;
use serde::{Deserialize, Serialize};

use crate::project::Project;
use crate::registries::manager::{Manager, Registry, TokenKind, netrc_path};
use crate::registries::probe;
use crate::state::StateDirectory;
use crate::tool::Tool;

const FORMAT: u32 = 1;
/// A registry rarely moves its files.
const MAX_AGE: Duration = Duration::from_hours(7 * 24);
/// How soon a registry that did not answer is asked again. Until then, no start waits for it.
const RETRY_AFTER: Duration = Duration::from_mins(5);
/// The most registries of one package manager. Each takes a few of a manifest's HTTP rules.
const MAX_REGISTRIES: usize = 16;

#[derive(Serialize, Deserialize)]
struct Answer {
    expires: SystemTime,
    registries: Vec<Registry>,
}

/// Returns the registries of `manager`, which is asked again if anything that its answer rests on has changed.
pub(super) fn get(project: &Project, role: &str, manager: &dyn Manager) -> anyhow::Result<Vec<Registry>> {
    let Some(tool) = Tool::find(project, manager.programs()) else { return Ok(Vec::new()) };
    let key = format!("{role}-{}", fingerprint(project, manager, &tool));
    let path = project.config.join("registries.json");
    // A damaged file costs only the time to ask again.
    let mut answers: BTreeMap<String, Answer> = atomic_file::load(&path, FORMAT).unwrap_or_default();
    let now = SystemTime::now();
    answers.retain(|_, answer| answer.expires > now);
    if let Some(answer) = answers.remove(&key) {
        return Ok(answer.registries);
    }

    let found = manager.ask(project)?;
    ensure!(found.len() <= MAX_REGISTRIES, "your settings name over {MAX_REGISTRIES}");
    let mut answer = Answer { expires: now + MAX_AGE, registries: Vec::new() };
    for mut found in found {
        if probe::add_file_prefixes(project, manager, &mut found).is_none() {
            answer.expires = now + RETRY_AFTER;
        }
        let kind = |header: String| if header.starts_with("Bearer ") { TokenKind::Bearer } else { TokenKind::Other };
        answer.registries.push(Registry { token: found.authorization.map(kind), ..found.registry });
    }
    let registries = answer.registries.clone();
    answers.insert(key, answer);
    // With a read-only home, each start asks.
    if let Ok(_lock) = StateDirectory::open(&project.config) {
        let _ = atomic_file::store(&path, FORMAT, &answers);
    }
    Ok(registries)
}

fn fingerprint(project: &Project, manager: &dyn Manager, tool: &Tool) -> String {
    let mut inputs = String::new();
    for path in manager.files(project).into_iter().chain([tool.program.clone(), netrc_path(project)]) {
        let changed = path.metadata().ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()));
        let _ = writeln!(inputs, "{} {changed:?}", path.display());
    }
    for (name, value) in &tool.variables {
        let capitals = name.to_ascii_uppercase();
        if manager.variables().iter().any(|start| capitals.starts_with(start)) {
            let _ = writeln!(inputs, "{name}={value}");
        }
    }
    sha256_hex(inputs)
}
