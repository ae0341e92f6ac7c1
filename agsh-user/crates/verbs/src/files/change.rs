//! Verbs that write, move and remove files.

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_jobs::details::{Edit, Edited, FileWritten, temporary_name};
use agsh_jobs::job::Job;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::context::{Call, ChangeLabel, Context};
use crate::failure::Failure;
use crate::verb::{Effect, Verb};

/// The limit on the content of one write, or on the total size of one call's edits.
const MAX_WRITE_BYTES: usize = 4 << 20;
/// Each edit costs one pass over the file.
const MAX_EDITS: usize = 100;

fn check_size(size: usize) -> Result<(), Failure> {
    if size > MAX_WRITE_BYTES {
        return Err(Failure::Error(format!(
            "the content has {size} bytes, over the limit of {MAX_WRITE_BYTES}; nothing was written"
        )));
    }
    Ok(())
}

/// Returns whether the rules allow writing `path` through a temporary file. The worker cannot tell, because it does not
/// know of grants made after the run started. This only selects the method: the kernel still enforces the rules.
fn may_stage(context: &Context, path: &str) -> bool {
    let path = text::to_path(path);
    context.decide(path.with_file_name(temporary_name(0)), Rights::WRITE | Rights::REMOVE).allowed
        && context.decide(path, Rights::WRITE).allowed
}

/// Rejects an empty path. Other verbs treat it as the cwd, but in a move or removal it is probably a mistake, and a
/// destructive one.
fn check_not_empty(path: &str) -> Result<(), Failure> {
    if path.is_empty() { Err(Failure::Error("a path is empty; nothing was changed".into())) } else { Ok(()) }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct WriteFile {
    path: String,
    content: String,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Written {
    path: String,
    size: usize,
    created: bool,
}

impl Verb for WriteFile {
    const NAME: &str = "write_file";
    const DESCRIPTION: &str = "Create a text file, with any missing directories, or replace all of it.";
    const EFFECT: Effect = Effect::Overwrites;
    type Output = Written;

    fn target(&self, context: &Context) -> String {
        context.absolute(&self.path)
    }

    fn describe_change(&self, context: &Context) -> Option<ChangeLabel> {
        Some(ChangeLabel::of_path(context, &self.path))
    }

    async fn call(self, call: &Call) -> Result<Written, Failure> {
        let path = self.target(call);
        let size = self.content.len();
        check_size(size)?;
        let job = Job::WriteFile { path: path.clone(), content: self.content, may_stage: may_stage(call, &path) };
        let FileWritten { created } = call.run_job(&job).await?.value;
        Ok(Written { path, size, created })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct EditFile {
    path: String,
    edits: Vec<Edit>,
    #[serde(default)]
    dry_run: bool,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Changes {
    path: String,
    diff: String,
    replacements: usize,
}

impl Verb for EditFile {
    const NAME: &str = "edit_file";
    const DESCRIPTION: &str =
        "Replace exact text. Each `old` must occur once, unless `all`. If one edit fails, none is made.";
    const EFFECT: Effect = Effect::Alters;
    type Output = Changes;

    fn target(&self, context: &Context) -> String {
        context.absolute(&self.path)
    }

    fn describe_change(&self, context: &Context) -> Option<ChangeLabel> {
        Some(ChangeLabel::of_path(context, &self.path))
    }

    async fn call(self, call: &Call) -> Result<Changes, Failure> {
        let path = self.target(call);
        let Self { edits, dry_run, .. } = self;
        if !(1..=MAX_EDITS).contains(&edits.len()) {
            return Err(Failure::Error(format!("give from 1 to {MAX_EDITS} edits, not {}", edits.len())));
        }
        check_size(edits.iter().map(|edit| edit.old.len() + edit.new.len()).sum())?;
        let job = Job::EditFile { path: path.clone(), edits, dry_run, may_stage: may_stage(call, &path) };
        let Edited { diff, replacements } = call.run_job(&job).await?.value;
        Ok(Changes { path, diff, replacements })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct MakeDir {
    path: String,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Made {
    path: String,
    created: bool,
}

impl Verb for MakeDir {
    const NAME: &str = "make_dir";
    const DESCRIPTION: &str = "Make a directory and its parents.";
    const EFFECT: Effect = Effect::Ensures;
    type Output = Made;

    fn target(&self, context: &Context) -> String {
        context.absolute(&self.path)
    }

    fn describe_change(&self, context: &Context) -> Option<ChangeLabel> {
        Some(ChangeLabel::of_path(context, &self.path))
    }

    async fn call(self, call: &Call) -> Result<Made, Failure> {
        let path = self.target(call);
        let created = call.run_job(&Job::MakeDir { path: path.clone() }).await?.value;
        Ok(Made { path, created })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct MovePath {
    path: String,
    to: String,
    #[serde(default)]
    overwrite: bool,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Moved {
    /// The new path.
    path: String,
}

impl Verb for MovePath {
    const NAME: &str = "move_path";
    const DESCRIPTION: &str = "Move or rename a file or directory. `to` is its whole new path.";
    const EFFECT: Effect = Effect::Alters;
    const LOGGED: &[&str] = &["to"];
    type Output = Moved;

    fn target(&self, context: &Context) -> String {
        context.absolute(&self.path)
    }

    fn describe_change(&self, _: &Context) -> Option<ChangeLabel> {
        Some(ChangeLabel::of_command(&[self.path.clone(), self.to.clone()]))
    }

    async fn call(self, call: &Call) -> Result<Moved, Failure> {
        check_not_empty(&self.path)?;
        check_not_empty(&self.to)?;
        let from = self.target(call);
        let to = call.absolute(&self.to);
        call.run_job::<()>(&Job::Move { from, to: to.clone(), overwrite: self.overwrite }).await?;
        Ok(Moved { path: to })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RemovePath {
    path: String,
    #[serde(default)]
    recursive: bool,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Removed {
    path: String,
    removed: u64,
}

impl Verb for RemovePath {
    const NAME: &str = "remove_path";
    const DESCRIPTION: &str = "Remove a file, link or directory.";
    const EFFECT: Effect = Effect::Overwrites;
    type Output = Removed;

    fn target(&self, context: &Context) -> String {
        context.absolute(&self.path)
    }

    fn describe_change(&self, context: &Context) -> Option<ChangeLabel> {
        Some(ChangeLabel::of_path(context, &self.path))
    }

    async fn call(self, call: &Call) -> Result<Removed, Failure> {
        check_not_empty(&self.path)?;
        let path = self.target(call);
        let removed = call.run_job(&Job::Remove { path: path.clone(), recursive: self.recursive }).await?.value;
        Ok(Removed { path, removed })
    }
}
