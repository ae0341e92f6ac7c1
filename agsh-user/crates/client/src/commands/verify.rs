//! `agsh audit verify`: checks the log's hash chain and its signatures, and optionally compares it with an export.

use std::io::{BufRead as _, BufReader, Read as _, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use agsh_api::device::DEVICE;
use agsh_api::proto::audit_client::AuditClient;
use agsh_api::proto::{TailRequest, VerifyRequest, VerifyResponse, rfc3339};
use agsh_base::binary::Binary;
use agsh_base::home::Home;
use agsh_base::{output, text};
use agsh_ipc::signing::VERIFY_ARGUMENT;
use agsh_policy::Source;
use agsh_sys::wire;
use anyhow::{Context as _, ensure};
use prost::Message as _;
use serde::Deserialize;
use tonic::transport::Channel;

use crate::connection;

/// The size of one exported line. An event is at most 3 MiB, but OCSF repeats and escapes parts of it.
const MAX_LINE_BYTES: u64 = 32 << 20;
/// The number of lines in all files together, not counting other hosts' events. Each line takes 40 bytes of memory.
const MAX_LINES: usize = 10_000_000;

#[derive(clap::Args, Default)]
pub struct Args {
    /// Also check that the log has this event: an export's `metadata.sequence` and `metadata.uid`.
    #[arg(long, value_name = "SEQ:HASH", value_parser = parse_head)]
    head: Option<Link>,
    /// Also check the log against exported JSON lines, in OCSF or as `audit tail --json` prints them.
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with = "head")]
    against: Vec<PathBuf>,
    /// The public key that must have signed the log, in PEM [default: the one that this host publishes].
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Check this copy of a log, without the services.
    #[arg(long, value_name = "FILE", requires = "key", conflicts_with_all = ["head", "against"])]
    log: Option<PathBuf>,
    /// Print the result as a JSON object.
    #[arg(long)]
    json: bool,
}

/// One link of the hash chain: an event's sequence number and its hash.
type Link = (u64, [u8; 32]);

/// The fields that are read from an exported line. The others are skipped and take no memory.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Exported {
    seq: u64,
    hash: String,
    kind: String,
    metadata: Metadata,
    device: Device,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    sequence: u64,
    uid: String,
    event_code: String,
}

#[derive(Default, Deserialize)]
struct Device {
    uid: Option<String>,
}

fn link(seq: u64, hash: &str) -> Option<Link> {
    let mut bytes = [0; 32];
    hex::decode_to_slice(hash, &mut bytes).ok()?;
    (seq > 0).then_some((seq, bytes))
}

fn parse_head(text: &str) -> Result<Link, &'static str> {
    let head = text.split_once(':').and_then(|(seq, hash)| link(seq.parse().ok()?, hash));
    head.ok_or("write an event's number, a colon, and the 64 hex digits of its hash")
}

/// Appends the links of this host's events in one exported file. If the log was rewritten, a sequence number can appear
/// with more than one hash.
fn read_export(path: &Path, links: &mut Vec<Link>, lines_left: &mut usize) -> anyhow::Result<()> {
    let mut file = BufReader::new(std::fs::File::open(path)?);
    let mut line = Vec::new();
    for number in 1_u64.. {
        line.clear();
        if (&mut file).take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut line)? == 0 {
            break;
        }
        ensure!(line.len() as u64 <= MAX_LINE_BYTES, "line {number} is over {} MiB", MAX_LINE_BYTES >> 20);
        let event: Exported = serde_json::from_slice(&line).unwrap_or_default();
        // An `events_missed` notice is not an event in the log, and has no hash.
        let is_notice = event.kind == "events_missed" || event.metadata.event_code == "events_missed";
        if !line.trim_ascii().is_empty() && !is_notice {
            let found = link(event.metadata.sequence, &event.metadata.uid).or_else(|| link(event.seq, &event.hash));
            let found = found.with_context(|| format!("line {number} is not an event of agsh's"))?;
            if event.device.uid.is_some_and(|uid| uid != DEVICE.uid) {
                continue;
            }
            links.push(found);
        }
        ensure!(*lines_left > 0, "the export has over {MAX_LINES} lines; verify it in parts");
        *lines_left -= 1;
    }
    Ok(())
}

/// Returns the links with sequence number `seq`, in the order of the export. `links` must be sorted by sequence number.
fn links_of(links: &[Link], seq: u64) -> &[Link] {
    &links[links.partition_point(|link| link.0 < seq)..links.partition_point(|link| link.0 <= seq)]
}

pub async fn verify(home: &Home, args: Args, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let mut links: Vec<Link> = args.head.into_iter().collect();
    let mut lines_left = MAX_LINES;
    for path in &args.against {
        read_export(path, &mut links, &mut lines_left).with_context(|| format!("cannot read {}", path.display()))?;
    }
    ensure!(args.against.is_empty() || !links.is_empty(), "the export has no event of this host, {}", DEVICE.uid);
    links.sort_by_key(|link| link.0);
    let expected_seq = links.last().map_or(0, |link| link.0);
    let expected_hash = links_of(&links, expected_seq).first().map(|link| hex::encode(link.1)).unwrap_or_default();
    let public_key = args.key.as_deref().map(Source::read).transpose()?.map(|file| file.text().to_owned());
    ensure!(public_key.as_ref().is_none_or(|key| !key.is_empty()), "the key's file is empty");
    let public_key = public_key.unwrap_or_default();
    let mut report = if let Some(log) = &args.log {
        verify_copy(log, &public_key)?
    } else {
        let mut audit = AuditClient::new(connection::connect(home).await?);
        let request = VerifyRequest { expected_seq, expected_hash, public_key };
        let mut report = connection::into_result(audit.verify(request).await)?;
        if !args.against.is_empty() {
            find_first_difference(&mut audit, &links, &mut report).await?;
        }
        report
    };
    if args.key.is_some() && report.intact && report.signed_through_seq == 0 {
        report = VerifyResponse { intact: false, problem: "nothing in it is signed".into(), ..report };
    }
    output::print(out, &if args.json { output::json(&report)? } else { describe(&report, expected_seq) })?;
    Ok(if report.intact { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Only `agsh-broker` has the code that reads a log's file.
fn verify_copy(log: &Path, key: &str) -> anyhow::Result<VerifyResponse> {
    let (socket, helpers_end) = UnixStream::pair()?;
    let mut helper = Command::new(Binary::Broker.path()?)
        .arg(VERIFY_ARGUMENT)
        .stdin(OwnedFd::from(helpers_end))
        .spawn()
        .context("cannot start agsh-broker")?;
    let answer = wire::send(&socket, &(log, key)).and_then(|()| wire::receive::<Result<Vec<u8>, String>>(&socket));
    helper.wait()?;
    Ok(VerifyResponse::decode(answer.context("agsh-broker has not answered")?.map_err(anyhow::Error::msg)?.as_slice())?)
}

/// Compares every exported link with the log, and records the first difference in `report`. The last link alone can
/// show that the log was rewritten, but not where. It also misses a rewrite after which the exporter continued on the
/// new chain.
async fn find_first_difference(
    audit: &mut AuditClient<Channel>,
    links: &[Link],
    report: &mut VerifyResponse,
) -> anyhow::Result<()> {
    let (Some(&(from_seq, _)), Some(&(last, _))) = (links.first(), links.last()) else { return Ok(()) };
    let last = if report.intact { last } else { last.min(report.broken_seq.saturating_sub(1)) };
    let mut events = connection::into_result(audit.tail(TailRequest { from_seq, ..TailRequest::default() }).await)?;
    loop {
        let event = match events.message().await {
            Ok(Some(event)) if event.hash.is_empty() => continue,
            Ok(Some(event)) if event.seq <= last => event,
            // Either the comparison is complete, or the stream failed on damage that the report already names.
            Err(status) if report.intact => return Err(connection::to_error(&status)),
            _ => return Ok(()),
        };
        if links_of(links, event.seq).iter().any(|&exported| Some(exported) != link(event.seq, &event.hash)) {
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
    lines.push(match report.signed_through_seq {
        0 => "Nothing in it is signed.".into(),
        seq => format!(
            "It is signed through event {seq}, and has been signed since {}.",
            rfc3339(report.signed_since_unix_nano, 0)
        ),
    });
    let pruned = report.pruned_through_seq;
    if pruned != 0 {
        lines.push(format!("Retention has dropped events up to {pruned}."));
    }
    if expected_seq != 0 {
        lines.push(format!("It agrees with the export through event {expected_seq}."));
    }
    lines.join("\n")
}
