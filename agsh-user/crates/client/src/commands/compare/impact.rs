//! `agsh impact`: says whom a proposed `host.toml` would break.

use std::path::PathBuf;

use agsh_api::proto::TailRequest;
use agsh_api::proto::audit_client::AuditClient;
use agsh_api::proto::event::Kind;
use agsh_base::home::Home;
use agsh_compare::impact::{Impact, Report, RuleImpact};
use agsh_host::Host;
use agsh_policy::Source;
use nix::unistd::User;

use crate::commands::compare::past_run::read_history_with;
use crate::commands::compare::print::{print_json, print_lines};
use crate::connection;
use crate::event_filter::RunFilter;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The proposed file.
    #[arg(long, value_name = "FILE")]
    host: PathBuf,
    #[command(flatten)]
    filter: RunFilter,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(home: &Home, args: Args) -> anyhow::Result<bool> {
    let host = Host::with_file(home, Some(Source::read(&args.host)?))?;
    let mut impact = Impact::new(&host, home);
    let mut audit = AuditClient::new(connection::connect(home).await?);
    let kinds = vec!["run_started".into(), "exec_outside".into()];
    let mut events = connection::into_result(audit.tail(TailRequest { kinds, ..args.filter.to_request()? }).await)?;
    // The stream is read to its end first. Left unread, it would use up the connection's window.
    let mut runs = Vec::new();
    while let Some(event) = events.message().await.map_err(|status| connection::to_error(&status))? {
        match &event.kind {
            Some(Kind::RunStarted(_)) => runs.push(event.run_id),
            Some(Kind::ExecOutside(exec)) => {
                let user = User::from_uid(event.uid.into())
                    .ok()
                    .flatten()
                    .map_or_else(|| event.uid.to_string(), |user| user.name);
                impact.add_exec_outside(&user, exec);
            }
            _ => {}
        }
    }
    for run in runs {
        match read_history_with(&mut audit, &run).await {
            Ok(history) => impact.add_run(&history),
            Err(_) => impact.add_unreadable(),
        }
    }
    let report = impact.finish();
    if args.json {
        print_json(&report)?;
    } else {
        print_lines(&describe(&report))?;
    }
    Ok(report.rules.is_empty())
}

fn describe(report: &Report) -> Vec<String> {
    let affected = if report.affected == 0 { "none".into() } else { report.affected.to_string() };
    let mut lines =
        vec![format!("Of the {} runs in the log, {affected} would have been refused or broken.", report.runs)];
    for RuleImpact { rule, effect, users, runs, examples, .. } in &report.rules {
        let users: Vec<_> = users.iter().map(|(user, count)| format!("{user} ({count})")).collect();
        lines.extend([String::new(), rule.clone(), format!("  users:   {}", users.join(", "))]);
        lines.extend(examples.iter().map(|example| format!("  {:8} {example}", format!("{effect}:"))));
        lines.extend((!runs.is_empty()).then(|| format!("  runs:    {}", runs.join(" "))));
    }
    let notes = [
        (report.without_reads, "were not started with --record, so not all that their programs read is known"),
        (
            report.without_kernel_events,
            "are of the landlock tier, so only their manifests and their calls were checked",
        ),
        (
            report.incomplete,
            "could not be checked whole, since some of their events are lost, pruned, summed up or unreadable",
        ),
    ];
    lines.extend(
        notes
            .into_iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, note)| format!("Note: {count} of the runs {note}.")),
    );
    lines
}
