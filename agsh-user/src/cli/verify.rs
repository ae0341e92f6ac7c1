//! `agsh audit verify`

use std::collections::BTreeMap;
use std::io::{BufRead as _, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, ensure};
use serde_json::Value;
use tonic::transport::Channel;

use super::client;
use crate::audit::ocsf::DEVICE;
use crate::audit::render;
use crate::home::Home;
use crate::proto::audit_client::AuditClient;
use crate::proto::{TailRequest, VerifyRequest, VerifyResponse};
use crate::text;

#[derive(clap::Args, Default)]
pub struct Args {
    /// Also check that the log has this event: an export's `metadata.sequence` and `metadata.uid`.
    #[arg(long, value_name = "SEQ:HASH", value_parser = parse_head)]
    head: Option<(u64, String)>,
    /// Also check the log against exported JSON lines, in OCSF or as `audit tail --json` prints them.
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with = "head")]
    against: Vec<PathBuf>,
    /// Print the result as a JSON object.
    #[arg(long)]
    json: bool,
}

fn link(seq: u64, hash: &str) -> Option<(u64, String)> {
    let is_hash = hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
    (seq > 0 && is_hash).then(|| (seq, hash.to_ascii_lowercase()))
}

fn parse_head(text: &str) -> Result<(u64, String), &'static str> {
    let head = text.split_once(':').and_then(|(seq, hash)| link(seq.parse().ok()?, hash));
    head.ok_or("write an event's number, a colon, and the 64 hex digits of its hash")
}

/// The hashes that exports give each of this host's events. A log that was rewritten has had more than one.
type Links = BTreeMap<u64, Vec<String>>;

fn read_export(path: &Path, links: &mut Links) -> anyhow::Result<()> {
    for (number, line) in (1..).zip(BufReader::new(std::fs::File::open(path)?).lines()) {
        let line = line?;
        if line.trim().is_empty() {
            continue;
        }
        let event: Value = serde_json::from_str(&line).unwrap_or_default();
        let of = |seq: &Value, hash: &Value| link(seq.as_u64()?, hash.as_str()?);
        let found =
            of(&event["metadata"]["sequence"], &event["metadata"]["uid"]).or_else(|| of(&event["seq"], &event["hash"]));
        let (seq, hash) = found.with_context(|| format!("line {number} is not an event of agsh's"))?;
        if event["device"]["uid"].as_str().is_none_or(|uid| uid == DEVICE.uid) {
            let hashes = links.entry(seq).or_default();
            hashes.extend((!hashes.contains(&hash)).then_some(hash));
        }
    }
    Ok(())
}

pub async fn verify(home: &Home, args: Args, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let mut links: Links = args.head.into_iter().map(|(seq, hash)| (seq, vec![hash])).collect();
    for path in &args.against {
        read_export(path, &mut links).with_context(|| format!("cannot read {}", path.display()))?;
    }
    ensure!(args.against.is_empty() || !links.is_empty(), "the export has no event of this host, {}", DEVICE.uid);
    let (expected_seq, expected_hash) =
        links.last_key_value().map(|(seq, hashes)| (*seq, hashes[0].clone())).unwrap_or_default();
    let mut audit = AuditClient::new(client::connect(home).await?);
    let mut report = client::answer(audit.verify(VerifyRequest { expected_seq, expected_hash }).await)?;
    if !args.against.is_empty() {
        find_first_difference(&mut audit, &links, &mut report).await?;
    }
    client::print(out, &if args.json { render::json(&report)? } else { describe(&report, expected_seq) })?;
    Ok(if report.intact { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The last link shows that a log was rewritten, and the others from where on. They also show a rewrite that the
/// export has since followed.
async fn find_first_difference(
    audit: &mut AuditClient<Channel>,
    links: &Links,
    report: &mut VerifyResponse,
) -> anyhow::Result<()> {
    let (Some(&from_seq), Some(&last)) = (links.keys().next(), links.keys().next_back()) else { return Ok(()) };
    let last = if report.intact { last } else { last.min(report.broken_seq.saturating_sub(1)) };
    let mut events = client::answer(audit.tail(TailRequest { from_seq, ..TailRequest::default() }).await)?;
    loop {
        let event = match events.message().await {
            Ok(Some(event)) if event.seq <= last => event,
            // The damage is in the report already.
            Err(status) if report.intact => return Err(client::failure(&status)),
            _ => return Ok(()),
        };
        if links.get(&event.seq).is_some_and(|hashes| hashes.iter().any(|hash| *hash != event.hash)) {
            let problem = format!("event {} is the first whose hash is not the one that was exported", event.seq);
            *report = VerifyResponse { intact: false, broken_seq: event.seq, problem, ..report.clone() };
            return Ok(());
        }
    }
}

fn describe(report: &VerifyResponse, expected_seq: u64) -> String {
    if !report.intact {
        return format!("The log is broken: {}.", text::printable(&report.problem));
    }
    let mut lines =
        vec![format!("The log is intact through event {}, whose hash is {}.", report.head_seq, report.head_hash)];
    let pruned = report.pruned_through_seq;
    lines.extend((pruned != 0).then(|| format!("Retention has dropped events up to {pruned}.")));
    lines.extend((expected_seq != 0).then(|| format!("It agrees with the export through event {expected_seq}.")));
    lines.join("\n")
}
