//! `agsh replay`: evaluates what a past run did against its own manifest or another, or executes it again.

use std::path::PathBuf;

use agsh_base::home::Home;
use agsh_base::output;
use agsh_compare::canonical;
use agsh_compare::replay::{Change, Report, check};
use agsh_launch::PolicyFlags;
use agsh_manifest::{Request, seal};
use agsh_policy::Evaluator;

use crate::commands::compare::past_run::{PastRun, read_history, require_workspace};
use crate::commands::compare::print::{print_json, print_lines};
use crate::commands::compare::{diff, execute};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    past: PastRun,
    /// The manifest to try [default: the run's own, as it was sealed].
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
    /// A role to try, as if it were listed in the manifest's `extends`. Can be repeated.
    #[arg(long, value_name = "NAME")]
    role: Vec<String>,
    /// Repeat the run in a new one, with all its side effects, and compare the two as `diff` does.
    #[arg(long)]
    execute: bool,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(home: &Home, args: Args) -> anyhow::Result<bool> {
    let history = read_history(home, &args.past.run).await?;
    let workspace = args.past.workspace(&history)?;
    let own = canonical::parse(&history.started.manifest, Some(&workspace))?;
    let is_own = args.manifest.is_none() && args.role.is_empty();
    if args.execute || !is_own {
        require_workspace(&workspace)?;
    }
    let flags =
        PolicyFlags { manifest: args.manifest, role: args.role, workspace: Some(workspace), ..PolicyFlags::default() };
    if args.execute {
        let run = execute::run(home, &history, flags, is_own.then_some(own)).await?;
        return diff::show(&history, &read_history(home, &run.to_string()).await?, args.json);
    }
    let tried = if is_own {
        own.clone()
    } else {
        let sources = flags.read()?;
        let workspace = &*own.workspace;
        let tilde = &*own.home;
        let manifest = sources.manifest.as_ref();
        let request = Request { manifest, roles: &flags.role, workspace, tilde, user_home: tilde, chosen_by: &[] };
        let home = &Home { user_config: Some(flags.user_directories()?.config), ..home.clone() };
        let (sealed, warnings) = seal::seal(&request, home)?;
        for warning in warnings {
            output::print_error(&format!("warning: {warning}"));
        }
        sealed
    };
    let report = check(&history, &Evaluator::new(own)?, &Evaluator::new(tried)?);
    if args.json {
        print_json(&report)?;
    } else {
        print_lines(&describe(&report))?;
    }
    Ok(report.broken.is_empty())
}

fn describe(Report { checked, broken, opened, notes }: &Report) -> Vec<String> {
    let line = |change: &Change| {
        let times = if change.times > 1 { format!(", and {} more", change.times - 1) } else { String::new() };
        format!("  {}: {} (event {}{times})", change.what, change.rule, change.seq)
    };
    let mut lines = vec![match broken.len() {
        0 => format!("Of the {checked} things that the run tried, none that went through would be refused."),
        count => format!("Of the {checked} things that the run tried, {count} went through and would be refused:"),
    }];
    lines.extend(broken.iter().map(line));
    if !opened.is_empty() {
        lines.push("These were refused, and would go through:".into());
    }
    lines.extend(opened.iter().map(line));
    lines.extend(notes.iter().map(|note| format!("Note: {note}.")));
    lines
}
