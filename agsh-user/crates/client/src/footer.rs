//! The footer that follows a run's output: the denials and limits that may explain how the command ended.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use agsh_api::proto::audit_client::AuditClient;
use agsh_api::proto::event::Kind;
use agsh_api::proto::{Denial, TailRequest};
use agsh_api::render::{self, scrubbing_notice};
use agsh_api::rules::BUILT_IN;
use agsh_base::home::{Home, RUN_VARIABLE};
use agsh_base::output::print_error;
use agsh_base::text;
use agsh_ipc::ending::Reason;
use agsh_ipc::limit::Limit;
use agsh_ipc::run::RunId;
use agsh_launch::Ended;
use agsh_policy::NO_RULE;
use tonic::transport::Channel;

use crate::connection;

/// How many denials, and how many notices of scrubbed secrets, are shown. The log has the rest.
const MAX_SHOWN: usize = 5;
/// How many events are read for each query.
const MAX_READ: usize = 2000;
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Footer {
    /// The latest denial for each pair of operation and target.
    denials: Vec<Denial>,
    /// The operation and the target of each thing that a run which observes would have been denied.
    observed: BTreeSet<String>,
    limits: BTreeSet<String>,
    /// Notices about HTTP responses from which a secret was scrubbed.
    scrubbed: BTreeSet<String>,
    /// The real paths of the programs that were executed.
    programs: BTreeSet<String>,
    killed: bool,
}

/// Prints the footer to standard error.
pub(crate) fn show(home: &Home, Ended { runs, servers, limits, is_observing, ending, exit_code, passed_over }: &Ended) {
    // The log is read through the human door, which refuses callers inside a run.
    if std::env::var_os(RUN_VARIABLE).is_some() {
        return;
    }
    let mut was_killed = false;
    let tables = runs.iter().copied().zip(["the manifest".into(), "the manifest's [engine]".into()]);
    let of_servers = servers.iter().map(|(run, name)| (*run, format!("the manifest's [servers.{name}]")));
    for (index, (run, table)) in tables.chain(of_servers).enumerate() {
        let mut footer = Footer::load(home, run, !passed_over.is_empty(), *is_observing);
        // An engine shares its run's time limit and is killed with it, so report each of those only once.
        if ending.is_some_and(|ending| ending.reason == Reason::WallTime) {
            footer.limits.remove(&Limit::WallTime.explain(limits));
            if index == 0 {
                footer.limits.insert(Limit::WallTime.explain(limits));
            }
        }
        for message in footer.limits.iter().chain(footer.scrubbed.iter().take(MAX_SHOWN)) {
            print_error(message);
        }
        if footer.killed && !was_killed && index < runs.len() {
            was_killed = true;
            print_error(&format!("run {run} was ended by `agsh kill`"));
        }
        if let Some(notice) = passed_over.notice(&footer.programs) {
            print_error(&notice);
        }
        for what in footer.observed.iter().take(MAX_SHOWN) {
            print_error(&format!("the manifest would deny {}", text::clip(what)));
        }
        if footer.observed.len() > MAX_SHOWN {
            print_error(&format!("and more: see `agsh audit tail --denied --run {run}`"));
        }
        let mut harmless = Vec::new();
        if *exit_code == 0 {
            harmless = footer.denials.extract_if(.., |denial| !left_a_file_unwritten(denial)).collect();
            harmless.retain(|denial| !is_worked_around(denial));
        }
        for line in denial_lines(run, &footer.denials, &table) {
            print_error(&line);
        }
        if let Some(last) = harmless.last() {
            let more = if harmless.len() > 1 { format!(" and {} more", harmless.len() - 1) } else { String::new() };
            let target = text::clip(&last.target);
            print_error(&format!("denied {} of {target}{more}; see `agsh audit tail --run {run}`", last.operation));
        }
    }
}

/// Programs have fallbacks for a denied rename, link or ACL change.
fn is_worked_around(denial: &Denial) -> bool {
    denial.rule == BUILT_IN && ["rename", "link", "set_attributes"].contains(&denial.action.as_str())
}

/// Whether a denial is worth showing in full although the command succeeded. Programs often continue after a denied
/// write and leave their work incomplete.
fn left_a_file_unwritten(denial: &Denial) -> bool {
    denial.operation == "write" && denial.rule != NO_RULE && !is_worked_around(denial)
}

impl Footer {
    fn load(home: &Home, run: RunId, wants_programs: bool, is_observing: bool) -> Self {
        let mut footer = Self::default();
        // The footer is best effort. If the log cannot be read, it shows only what the worker reported.
        if let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build() {
            let _ = runtime.block_on(async {
                tokio::time::timeout(TIMEOUT, footer.read(home, run, wants_programs, is_observing)).await
            });
        }
        footer
    }

    async fn read(&mut self, home: &Home, run: RunId, wants_programs: bool, is_observing: bool) -> anyhow::Result<()> {
        let mut audit = AuditClient::new(connection::connect_if_running(home).await?);
        let groups: [&[&str]; 4] = [
            &["limit_hit", "run_ended", "server_changed"],
            &["kernel_denied"],
            &["name_lookup", "http_request"],
            &["http_response"],
        ];
        // After a flood each group of kinds gets a query of its own, so that denials cannot crowd out how the run ended.
        if !self.read_kinds(&mut audit, run, &groups.concat(), false).await? {
            for kinds in groups {
                self.read_kinds(&mut audit, run, kinds, false).await?;
            }
        }
        for (is_wanted, denied) in [(wants_programs, false), (is_observing, true)] {
            if is_wanted {
                self.read_kinds(&mut audit, run, &["kernel_allowed"], denied).await?;
            }
        }
        Ok(())
    }

    /// Returns whether it has read all such events.
    async fn read_kinds(
        &mut self,
        audit: &mut AuditClient<Channel>,
        run: RunId,
        kinds: &[&str],
        denied: bool,
    ) -> anyhow::Result<bool> {
        let kinds = kinds.iter().map(ToString::to_string).collect();
        let request = TailRequest { denied, run_id: run.to_string(), kinds, ..TailRequest::default() };
        let mut events = audit.tail(request).await?.into_inner();
        for _ in 0..MAX_READ {
            let Some(event) = events.message().await? else { return Ok(true) };
            if let Some(kind) = event.kind {
                self.add_event(kind);
            }
        }
        Ok(false)
    }

    fn add_event(&mut self, kind: Kind) {
        if let Some(denial) = kind.shown_denial() {
            self.denials.retain(|seen| (&seen.operation, &seen.target) != (&denial.operation, &denial.target));
            self.denials.push(denial.clone());
        }
        self.observed.extend(kind.would_deny().map(|denial| format!("{} of {}", denial.operation, denial.target)));
        match kind {
            Kind::KernelAllowed(allowed) if allowed.operation == "exec" => {
                self.programs.insert(allowed.target);
            }
            Kind::LimitHit(hit) => {
                self.limits.insert(hit.message);
            }
            Kind::ServerChanged(change) if change.action != "pinned" => {
                self.limits.insert(render::server_change(&change));
            }
            Kind::HttpResponse(reply) if reply.scrubbed > 0 => {
                self.scrubbed.insert(scrubbing_notice(&reply));
            }
            Kind::RunEnded(ended) => self.killed = ended.reason == Reason::Killed.name(),
            _ => {}
        }
    }
}

/// Formats the last denials, which are the most likely to have mattered, and the manifest lines that would allow them.
fn denial_lines(run: RunId, denials: &[Denial], table: &str) -> Vec<String> {
    let (earlier, shown) = denials.split_at(denials.len().saturating_sub(MAX_SHOWN));
    let mut lines = Vec::new();
    let mut additions: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for denial in shown {
        // TOML allows each key only once, so entries for the same key are merged into one line.
        match denial.suggestion.strip_suffix(']').and_then(|line| line.split_once(" = [")) {
            Some((key, entry)) if denial.rule == NO_RULE && denial.operation != "http" => {
                let what = if denial.action == "resolve" { "lookup" } else { &denial.operation };
                lines.push(format!("denied {} of {}: {}", what, denial.target, denial.rule));
                additions.entry(key).or_default().push(entry);
            }
            _ => lines.push(denial.message.trim_start_matches("agsh ").into()),
        }
    }
    if !earlier.is_empty() {
        lines.push(format!("and {} more: see `agsh audit tail --run {run}`", earlier.len()));
    }
    lines.extend(
        additions.iter().map(|(key, entries)| format!("to allow, add to {table}: {key} = [{}]", entries.join(", "))),
    );
    lines
}
