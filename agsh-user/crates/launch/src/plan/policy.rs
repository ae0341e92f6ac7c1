//! Applies a plan to the manifest of the plan's own run, and checks that each task fits inside that manifest.

use std::path::Path;

use agsh_base::home::Home;
use agsh_ipc::launch::Launch;
use agsh_manifest::agent::FULL_AUTONOMY;
use agsh_manifest::child::seal_child;
use agsh_policy::SealedManifest;
use anyhow::{Context as _, bail, ensure};

use crate::flags::PolicyFlags;
use crate::plan::child;
use crate::plan::definition::{Plan, Task};
use crate::run::work::require_model;

const SPAWN_VERB: &str = "spawn_agent";

/// Adds the plan's settings to `flags`. Roles from both add up, and `--manifest` takes precedence over the plan's.
pub(crate) fn merge_into_flags(plan: &Plan, flags: &mut PolicyFlags) {
    flags.role.splice(..0, plan.roles.clone());
    if flags.manifest.is_none() {
        flags.manifest.clone_from(&plan.manifest);
    }
    flags.plan = Some(plan.path.clone());
}

/// Caps the manifest's limits to the plan's budget, and adds the verb that starts children if the autonomy allows it.
pub(crate) fn amend_manifest(plan: &Plan, sealed: &mut SealedManifest) {
    sealed.limits.cap(&plan.budget);
    if sealed.limits.autonomy() == u64::from(FULL_AUTONOMY) && !may_spawn(sealed) {
        sealed.verbs.push(SPAWN_VERB.into());
    }
}

/// Fails if any task would be refused as a child of `parent`, so that such a plan starts nothing.
pub(crate) fn check_tasks(plan: &Plan, parent: &Launch, user_home: &Path, home: &Home) -> anyhow::Result<()> {
    ensure!(
        may_spawn(&parent.sealed),
        "a plan starts children, which takes autonomy {FULL_AUTONOMY} and no identity of the tier member"
    );
    let runs: usize = plan.tasks.iter().map(Task::known_runs).sum();
    if let Some(limit) = parent.sealed.limits.children
        && limit < runs as u64
    {
        bail!("the plan has {runs} runs, over its budget.children of {limit}");
    }
    for task in &plan.tasks {
        check_task(task, parent, user_home, home)
            .with_context(|| format!("nothing was started, because of the task {}", task.name))?;
    }
    Ok(())
}

/// Seals the task's manifest in the same way as the enforcer's helper will when the task starts.
fn check_task(task: &Task, parent: &Launch, user_home: &Path, home: &Home) -> anyhow::Result<()> {
    let (spawn, _) = child::request_for(task, None);
    for (key, inherited) in &parent.scope {
        ensure!(
            spawn.scope.get(key).is_none_or(|value| value == inherited),
            "it keeps the plan's scope, so it cannot have another {key}"
        );
    }
    let (sealed, _) = seal_child(spawn, (&parent.sealed, parent.tier, &[]), user_home, home)?;
    if task.prompt.is_some() {
        require_model(&sealed)?;
    }
    Ok(())
}

fn may_spawn(sealed: &SealedManifest) -> bool {
    sealed.verbs.iter().any(|verb| verb == SPAWN_VERB)
}
