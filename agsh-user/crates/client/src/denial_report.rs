//! Reads from the log what a run and its descendants were denied, for `--fail-on-denial` and `--report`.

use std::collections::BTreeMap;

use agsh_api::proto::audit_client::AuditClient;
use agsh_api::proto::event::Kind;
use agsh_api::proto::{Event, TailRequest};
use agsh_base::home::Home;
use agsh_ipc::run::{RunId, Tier};
use agsh_launch::{DenialReport, ReportedDenial};
use anyhow::ensure;
use tonic::transport::Channel;

use crate::connection;

/// The most different denials in a report.
const MAX_LISTED: usize = 10_000;

async fn visit(
    audit: &mut AuditClient<Channel>,
    request: TailRequest,
    mut visit: impl FnMut(Event),
) -> anyhow::Result<()> {
    let mut events = connection::into_result(audit.tail(request).await)?;
    while let Some(event) = events.message().await.map_err(|status| connection::to_error(&status))? {
        visit(event);
    }
    Ok(())
}

pub(crate) async fn read(home: &Home, run: RunId) -> anyhow::Result<DenialReport> {
    let mut audit = AuditClient::new(connection::connect(home).await?);
    let of = |run_id: &str, kinds: &[&str]| TailRequest {
        run_id: run_id.into(),
        kinds: kinds.iter().map(ToString::to_string).collect(),
        ..TailRequest::default()
    };
    let mut bounds = Vec::new();
    let run_id = run.to_string();
    visit(&mut audit, of(&run_id, &["run_started", "run_ended"]), |event| bounds.push(event)).await?;
    ensure!(bounds.len() == 2, "the log does not have the whole run");
    let mut runs = vec![run_id.clone()];
    visit(&mut audit, TailRequest { from_seq: bounds[0].seq, ..of("", &["run_started"]) }, |event| {
        if matches!(&event.kind, Some(Kind::RunStarted(child)) if runs.contains(&child.parent_run_id)) {
            runs.push(event.run_id);
        }
    })
    .await?;

    let enforcement = bounds[0].enforcement.clone();
    let has_kernel_denials = Tier::of_enforcement(&enforcement) == Some(Tier::Bpf);
    let mut report = DenialReport { run_id, enforcement, has_kernel_denials, ..DenialReport::default() };
    let mut places = BTreeMap::new();
    for run in &runs {
        visit(&mut audit, TailRequest { denied: true, ..of(run, &[]) }, |event| add(&mut report, &mut places, &event))
            .await?;
        visit(&mut audit, of(run, &["events_lost", "run_refused"]), |event| {
            report.unlisted += u64::from(matches!(event.kind, Some(Kind::RunRefused(_))));
            if let Some(Kind::EventsLost(lost)) = event.kind {
                // What would have been denied is among the allowed events.
                report.unlisted += lost.denied + if event.enforcement == Tier::Bpf.name() { 0 } else { lost.allowed };
            }
        })
        .await?;
    }
    Ok(report)
}

/// `places` has the index of each denial in the report.
fn add(report: &mut DenialReport, places: &mut BTreeMap<[String; 3], usize>, event: &Event) {
    let would_deny = event.kind.as_ref().and_then(Kind::would_deny);
    let Some(denial) = would_deny.or(event.denial()).cloned() else { return };
    let key = [&event.run_id, &denial.operation, &denial.target].map(Clone::clone);
    if let Some(&place) = places.get(&key) {
        report.denials[place].times += 1;
    } else if places.len() == MAX_LISTED {
        report.unlisted += 1;
    } else {
        places.insert(key, report.denials.len());
        report.denials.push(ReportedDenial {
            run_id: event.run_id.clone(),
            operation: denial.operation,
            target: denial.target,
            rule: denial.rule,
            rule_id: event.rule_id.clone(),
            source: denial.source,
            suggestion: denial.suggestion,
            observed: would_deny.is_some(),
            times: 1,
        });
    }
}
