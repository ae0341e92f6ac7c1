//! `agsh undo`: takes back what a run has changed in its workspace.

use std::io::stdout;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use agsh_base::exit_code::FAILED;
use agsh_base::output::{self, print_error};
use agsh_base::text;
use agsh_changes::journal::Journal;
use agsh_changes::report;
use agsh_changes::scope::Scope;
use agsh_changes::undo::{self, Left, Plan, Step, Undo};
use agsh_ipc::run::RunId;
use agsh_jobs::changes::Selection;
use anyhow::Context as _;
use nix::sys::signal::{SigSet, Signal};

use crate::changes::record::{Record, RunChoice};

/// How many steps are shown before the question, and how many paths that are left.
const MAX_SHOWN: usize = 50;

/// How many earlier runs are searched for one that has changed something.
const MAX_SEARCHED: usize = 100;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The id of a run or of an earlier undo [default: the latest run in this workspace], and then the only paths to
    /// restore.
    #[arg(value_name = "[RUN] [PATH]")]
    words: Vec<PathBuf>,
    #[command(flatten)]
    choice: RunChoice,
    /// Undo only this call, by its id in `agsh changes`.
    #[arg(long, value_name = "CALL", conflicts_with = "before")]
    call: Option<String>,
    /// Go back to just before this call.
    #[arg(long, value_name = "CALL")]
    before: Option<String>,
    /// Do not ask.
    #[arg(long, short)]
    yes: bool,
    /// Only show what would be done, in full.
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Also restore files that someone else has changed. What is replaced can still be brought back.
    #[arg(long)]
    force: bool,
}

pub(crate) fn run(args: &Args) -> ExitCode {
    undo(args).unwrap_or_else(|error| {
        output::report(&error);
        ExitCode::from(FAILED)
    })
}

fn undo(args: &Args) -> anyhow::Result<ExitCode> {
    let run = args.words.first().and_then(|word| word.to_str()).filter(|word| RunId::parse(word).is_some());
    let record = args.choice.open(run)?;
    let Record { store, history, .. } = &record;
    let scope = &history.header.scope;
    let paths = args.words[usize::from(run.is_some())..].iter().map(|path| resolve(path)).collect::<Result<_, _>>()?;
    let selection = Selection { call: args.call.clone(), before: args.before.clone(), paths };
    let earlier = undo::earlier_undos(store, history)?;
    let undo = Undo { store, history, run: &record.run, selection: &selection, earlier, force: args.force };

    let plan = undo::plan(&undo)?;
    let limit = if args.dry_run { usize::MAX } else { MAX_SHOWN };
    if plan.steps.is_empty() {
        say(&format!("There is nothing to undo of {}.{}", record.name(), hint(&record).unwrap_or_default()))?;
        return finish(scope, &plan.left, limit);
    }
    say(&format!("Undoing {} in {}:", record.name(), text::from_os(&scope.workspace)))?;
    show_steps(scope, &plan, limit)?;
    if args.dry_run {
        return finish(scope, &plan.left, limit);
    }
    if !args.yes {
        finish(scope, &plan.left, limit)?;
        if !history.is_exact && history.header.undoes.is_none() {
            say(
                "This includes any edit of your own from while the run was at work, which agsh cannot tell apart here.",
            )?;
        }
        if !output::confirm("Go ahead?")? {
            print_error("nothing was changed; pass --yes to undo without being asked");
            return Ok(ExitCode::FAILURE);
        }
    }

    // An undo takes a moment, and is best finished. One that is killed all the same can be run again.
    [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP].into_iter().collect::<SigSet>().thread_block()?;
    let id = RunId::random()?.to_string();
    say(&format!("To take this back, run `agsh undo {id}`."))?;
    let done = undo::apply_and_record(&undo, &plan, &id)?;
    let status = finish(scope, &done.left, limit)?;
    say(if done.steps.is_empty() { "Nothing was changed." } else { "Done." })?;
    store.prune_if_due()?;
    Ok(status)
}

fn say(line: &str) -> anyhow::Result<()> {
    output::print(&mut stdout(), &text::printable(line)).map(drop)
}

/// Makes a path absolute. No link in the workspace is followed, since the run may have planted it.
fn resolve(path: &Path) -> anyhow::Result<String> {
    let absolute = std::path::absolute(path).with_context(|| format!("cannot use the path {}", text::from_os(path)))?;
    Ok(text::from_path(agsh_sys::path::normalize(&absolute)))
}

/// If this run has changed nothing, names the latest one before it that has.
fn hint(Record { store, history, .. }: &Record) -> Option<String> {
    let journals = store.workspace_dir(&history.header.scope.workspace).journals();
    let earlier = journals.iter().rev().skip_while(|file| file.id != history.header.id).skip(1).take(MAX_SEARCHED);
    let has_changes = |file: &&_| Journal::read(file).is_ok_and(|journal| journal.changes().next().is_some());
    let latest = earlier.filter(|file| !file.is_undo && history.changes.is_empty()).find(has_changes)?;
    Some(format!(" For the latest run here that changed anything, use `agsh undo {}`.", latest.id))
}

fn show_steps(scope: &Scope, plan: &Plan, limit: usize) -> anyhow::Result<()> {
    let is_directory = |step: &Step| if step.target.is_absent() { &step.current } else { &step.target }.is_directory();
    let shown: Vec<_> =
        plan.steps.iter().filter(|step| report::is_worth_listing(scope, &step.path, is_directory(step))).collect();
    for step in shown.iter().take(limit) {
        let action = if step.target.is_absent() { "remove " } else { "restore" };
        say(&format!(
            "  {action}  {}{}",
            text::from_os(scope.relative(&step.path)),
            if is_directory(step) { "/" } else { "" }
        ))?;
    }
    if shown.len() > limit {
        say(&format!("  and {} more, which --dry-run lists", shown.len() - limit))?;
    }
    Ok(())
}

/// Names what is left as it is, and returns the exit status.
fn finish(scope: &Scope, left: &[Left], limit: usize) -> anyhow::Result<ExitCode> {
    for Left { path, reason } in left.iter().take(limit) {
        say(&format!("  leave    {}: {reason}", text::from_os(scope.relative(path))))?;
    }
    if left.len() > limit {
        say(&format!("  and leave {} more, which --dry-run lists", left.len() - limit))?;
    }
    Ok(if left.iter().any(|left| left.reason.is_shortfall()) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
