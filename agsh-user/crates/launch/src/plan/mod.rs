//! `agsh plan`: a file's tasks as child runs, with no model deciding among them.
//!
//! The plan is read and checked out here. A run of the plan's own manifest then conducts it, so that each task is a
//! child like any other: inside that manifest, on its budget, and ended with it.

pub(crate) mod file;
pub(crate) mod run;
pub mod scheduler;
pub(crate) mod summary;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use agsh_base::exit_code::EXIT_FAILED;
use agsh_base::home::Home;
use agsh_base::output;
use agsh_ipc::launch::{Launch, Spawn};
use agsh_manifest::agent::FULL_AUTONOMY;
use agsh_manifest::child::seal_child;
use agsh_policy::{Limits, SealedManifest};
use anyhow::{Context as _, anyhow, ensure};
use serde::{Deserialize, Serialize};

use crate::broker_client::BrokerClient;
use crate::flags::PolicyFlags;
use crate::run::foreground;
use crate::run::prepare::RunFlags;
use crate::run::work::{Work, needs_a_model};

/// The output of each is held until the plan ends.
const MAX_RUNS: usize = 256;
/// A plan goes on a command line, where the kernel allows one argument 128 KiB.
const MAX_BYTES: usize = 120 << 10;
const ITEM: &str = "${item}";
const SPAWN: &str = "spawn_agent";

#[derive(clap::Args)]
pub struct Args {
    file: PathBuf,
    #[command(flatten)]
    flags: RunFlags,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
struct Options {
    /// Give standard input to the tasks that wait for no other.
    #[arg(long)]
    stdin: bool,
    /// Print the results as JSON.
    #[arg(long)]
    json: bool,
}

/// Warrants store it, so it and its parts may only gain fields that have a default.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub path: PathBuf,
    roles: Vec<String>,
    manifest: Option<PathBuf>,
    budget: Limits,
    parallel: usize,
    tasks: Vec<Task>,
}

#[derive(Serialize, Deserialize)]
pub struct Task {
    name: String,
    roles: Vec<String>,
    /// Its name and its text.
    manifest: Option<(String, String)>,
    workspace: PathBuf,
    scope: BTreeMap<String, String>,
    /// A prompt, or else a command.
    prompt: Option<String>,
    command: Vec<String>,
    /// Places in the plan's list.
    after: Vec<usize>,
    items: Items,
}

#[derive(Serialize, Deserialize)]
enum Items {
    None,
    Listed(Vec<String>),
    /// The lines that the task at this place writes.
    LinesOf(usize),
}

impl Task {
    /// How many runs it has, as far as the file says.
    fn known_runs(&self) -> usize {
        match &self.items {
            Items::None => 1,
            Items::Listed(items) => items.len(),
            Items::LinesOf(_) => 0,
        }
    }

    /// What to start for `item`. A task's label is its name.
    fn for_item(&self, item: Option<&str>) -> (Spawn, Work) {
        let fill = |text: &String| item.map_or_else(|| text.clone(), |item| text.replace(ITEM, item));
        let work = match &self.prompt {
            Some(prompt) => Work::Prompt { prompt: fill(prompt), flags: vec!["--stdin".into()] },
            None => Work::Command(self.command.iter().map(|word| fill(word).into()).collect()),
        };
        let labels = self.scope.iter().map(|(key, value)| (key.clone(), fill(value)));
        let spawn = Spawn {
            manifest: self.manifest.clone(),
            roles: self.roles.clone(),
            workspace: self.workspace.clone(),
            command: work.for_log(),
            scope: [("task".into(), self.name.clone())].into_iter().chain(labels).collect(),
            ..Spawn::default()
        };
        (spawn, work)
    }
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

    /// Roles add up, and a flag wins otherwise.
    pub fn add_to(&self, mut flags: PolicyFlags) -> PolicyFlags {
        flags.role.splice(..0, self.roles.clone());
        PolicyFlags {
            manifest: flags.manifest.or_else(|| self.manifest.clone()),
            plan: Some(self.path.clone()),
            ..flags
        }
    }

    pub(crate) fn amend(&self, sealed: &mut SealedManifest) {
        sealed.limits.cap(&self.budget);
        if sealed.limits.autonomy() == u64::from(FULL_AUTONOMY) && !sealed.verbs.iter().any(|verb| verb == SPAWN) {
            sealed.verbs.push(SPAWN.into());
        }
    }

    /// Seals each task as the enforcer will.
    pub fn check(&self, plan: &Launch, user_home: &Path, home: &Home) -> anyhow::Result<()> {
        ensure!(
            plan.sealed.verbs.iter().any(|verb| verb == SPAWN),
            "a plan starts children, which takes autonomy {FULL_AUTONOMY} and no identity of the tier member"
        );
        let runs: usize = self.tasks.iter().map(Task::known_runs).sum();
        if let Some(most) = plan.sealed.limits.children.filter(|&most| most < runs as u64) {
            return Err(anyhow!("the plan has {runs} runs, over its budget.children of {most}"));
        }
        for task in &self.tasks {
            let fits = || {
                let (spawn, _) = task.for_item(None);
                if let Some(key) =
                    plan.scope.iter().find(|(key, own)| spawn.scope.get(*key).is_some_and(|it| it != *own))
                {
                    return Err(anyhow!("it keeps the plan's scope, so it cannot have another {}", key.0));
                }
                let (sealed, _) = seal_child(spawn, (&plan.sealed, plan.tier, &[]), user_home, home)?;
                if task.prompt.is_some() { needs_a_model(&sealed) } else { Ok(()) }
            };
            fits().with_context(|| format!("nothing was started, because of the task {}", task.name))?;
        }
        Ok(())
    }
}

pub fn run(Args { file, flags, options }: Args, broker: &dyn BrokerClient) -> ExitCode {
    let switches = [("--stdin", options.stdin), ("--json", options.json)].into_iter().filter(|(_, is_on)| *is_on);
    match Plan::read(&file) {
        Ok(plan) => foreground::run_in_foreground(
            &flags,
            &Work::Plan { plan: Box::new(plan), flags: switches.map(|(flag, _)| flag.into()).collect() },
            broker,
        ),
        Err(error) => {
            output::report(&error);
            ExitCode::from(EXIT_FAILED)
        }
    }
}
