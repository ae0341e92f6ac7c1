//! Reads from the audit log what tells who made each of a run's changes, and which hosts the run reached.

use std::collections::HashMap;

use agsh_api::proto::audit_client::AuditClient;
use agsh_api::proto::event::Kind;
use agsh_api::proto::{Event, StatusRequest, TailRequest};
use agsh_api::rules::OWN_SOCKET;
use agsh_base::home::Home;
use agsh_base::text;
use agsh_changes::evidence::{Connection, Evidence, FileEvent, LogReader, Member, Source};
use agsh_credentials::REDACTED;
use agsh_ipc::run::Tier;
use anyhow::Context as _;
use tonic::Streaming;
use tonic::transport::Channel;

use crate::connection::{self, into_result};

/// The kinds of event that are read for each run.
const KINDS: [&str; 5] = ["kernel_allowed", "events_lost", "name_lookup", "http_request", "run_ended"];

pub(crate) struct GrpcLog {
    pub home: Home,
    pub may_start_services: bool,
}

struct Reader(AuditClient<Channel>);

impl LogReader for GrpcLog {
    fn evidence(&self, run: &str) -> anyhow::Result<Evidence> {
        connection::block_on(async { self.connect().await?.evidence(run).await })?
    }
}

impl GrpcLog {
    async fn connect(&self) -> anyhow::Result<Reader> {
        let channel = if self.may_start_services {
            connection::connect(&self.home).await
        } else {
            connection::connect_if_running(&self.home).await
        };
        Ok(Reader(AuditClient::new(channel?)))
    }

    /// Returns the id of the topmost ancestor of `run`, which is `run` itself if it has no parent.
    pub(crate) fn topmost(&self, run: &str) -> anyhow::Result<String> {
        connection::block_on(async {
            let mut reader = self.connect().await?;
            let mut id = run.to_owned();
            loop {
                match member(&reader.start_of(&id).await?) {
                    Some(child) if !child.parent.is_empty() => id = child.parent,
                    _ => return Ok(id),
                }
            }
        })?
    }
}

fn member(event: &Event) -> Option<Member> {
    let Some(Kind::RunStarted(started)) = &event.kind else { return None };
    Some(Member {
        id: event.run_id.clone(),
        parent: started.parent_run_id.clone(),
        is_engine: started.engine || !started.server.is_empty(),
        command: text::clip(&text::command_line(&started.command)),
        started: event.time_unix_nano,
        ended: None,
    })
}

async fn next(events: &mut Streaming<Event>) -> anyhow::Result<Option<Event>> {
    events.message().await.map_err(|status| connection::to_error(&status))
}

impl Reader {
    async fn tail(&mut self, run: &str, from_seq: u64, kinds: &[&str]) -> anyhow::Result<Streaming<Event>> {
        let kinds = kinds.iter().map(ToString::to_string).collect();
        into_result(self.0.tail(TailRequest { from_seq, run_id: run.into(), kinds, ..TailRequest::default() }).await)
    }

    async fn start_of(&mut self, run: &str) -> anyhow::Result<Event> {
        let start = next(&mut self.tail(run, 0, &["run_started"]).await?).await?;
        start.with_context(|| format!("the log has no run {}", text::clip(run)))
    }

    async fn evidence(&mut self, run: &str) -> anyhow::Result<Evidence> {
        let start = self.start_of(run).await?;
        let mut evidence = Evidence {
            has_all_events: Tier::of_enforcement(&start.enforcement) == Some(Tier::Bpf),
            ..Evidence::default()
        };
        evidence.runs.extend(member(&start));
        let end_seq = self.add_events(&mut evidence, 0).await?;
        let mut later = self.tail("", start.seq + 1, &["run_started"]).await?;
        while let Some(event) = next(&mut later).await?.filter(|event| event.seq < end_seq) {
            let is_known = |child: &Member| evidence.runs.iter().any(|known| known.id == child.parent);
            let child = member(&event).filter(is_known);
            evidence.runs.extend(child);
        }
        drop(later);
        for index in 1..evidence.runs.len() {
            self.add_events(&mut evidence, index).await?;
        }
        evidence.has_all_events &= into_result(self.0.status(StatusRequest {}).await)?.pruned_through_seq < start.seq;
        Ok(evidence)
    }

    /// Adds the events of one of the evidence's runs. Returns the sequence number of its end, or the largest there is.
    async fn add_events(&mut self, evidence: &mut Evidence, index: usize) -> anyhow::Result<u64> {
        let run = evidence.runs.get(index).context("the run's start is missing")?.id.clone();
        let mut events = self.tail(&run, 0, &KINDS).await?;
        let mut names = HashMap::new();
        let mut end_seq = u64::MAX;
        while let Some(Event { seq, time_unix_nano: time, kind, .. }) = next(&mut events).await? {
            let source = |call_id, command_pid| Source { run: run.clone(), call_id, command_pid };
            match kind {
                Some(Kind::KernelAllowed(event)) if event.operation == "write" => {
                    // A path that is cut or redacted matches no file.
                    evidence.has_all_events &= event.target.starts_with('/') && !event.target.contains(REDACTED);
                    let source = source(event.call_id, event.command_pid);
                    let is_rename = event.action.starts_with("rename");
                    let is_link = event.action.starts_with("link");
                    let file = FileEvent { time, path: event.target, fingerprint: None, is_rename, is_link, source };
                    match event.summary {
                        Some(summary) => evidence.add_summary(&file, &summary.paths, &summary.moved_paths),
                        None => evidence.files.push(file),
                    }
                }
                Some(Kind::KernelAllowed(event)) if event.operation == "connect" && event.rule != OWN_SOCKET => {
                    let host = with_name(&event.target, &names);
                    evidence.connections.push(Connection {
                        time,
                        host,
                        source: source(event.call_id, event.command_pid),
                    });
                }
                Some(Kind::NameLookup(lookup)) => {
                    names.extend(lookup.addresses.into_iter().map(|address| (address, lookup.name.clone())));
                }
                Some(Kind::HttpRequest(request)) if request.denial.is_none() && request.error.is_empty() => {
                    let Ok(url) = url::Url::parse(&request.url) else { continue };
                    let host =
                        format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(0));
                    evidence.connections.push(Connection {
                        time,
                        host,
                        source: source(request.call_id, request.command_pid),
                    });
                }
                Some(Kind::EventsLost(lost)) => evidence.has_all_events &= lost.allowed == 0,
                Some(Kind::RunEnded(_)) => {
                    evidence.runs[index].ended = Some(time);
                    end_seq = seq;
                }
                _ => {}
            }
        }
        Ok(end_seq)
    }
}

/// Replaces the address in a connection's target with the name that the run looked up, if it did.
fn with_name(target: &str, names: &HashMap<String, String>) -> String {
    let target = target.trim_start_matches("tcp://");
    let (scheme, rest) = target.split_at(target.find("://").map_or(0, |at| at + 3));
    let found =
        rest.rsplit_once(':').and_then(|(address, port)| Some((names.get(address.trim_matches(['[', ']']))?, port)));
    found.map_or_else(|| target.into(), |(name, port)| format!("{scheme}{name}:{port}"))
}
