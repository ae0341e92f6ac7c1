//! `agsh audit`: reads and checks the log, as a client of the gRPC service.

use std::io::Write;
use std::process::ExitCode;

use clap::builder::NonEmptyStringValueParser;
use tonic::transport::Channel;
use tonic::{Code, Response, Status, Streaming};

use super::client;
use super::verify::{self, verify};
use crate::audit::render;
use crate::home::Home;
use crate::os::hangup;
use crate::proto::event::Kind;
use crate::proto::{Event, StatusRequest, StatusResponse, TailRequest, audit_client::AuditClient};

/// JSON can take six bytes for one of an event's.
const MAX_MESSAGE_BYTES: usize = 7 * crate::audit::MAX_EVENT_BYTES;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print events in order, one a line.
    Tail(Tail),
    /// Check the hash chain. Exits with 0 if the log is intact, 1 if it is not, and 2 on an error.
    Verify(verify::Args),
    /// Show how far the log and its exporters have got. Exits with 1 if writing or an export is failing.
    Status {
        /// Print the result as a JSON object.
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args, Default)]
struct Tail {
    /// Only the events of this run.
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    run: Option<String>,
    /// Start at this sequence number.
    #[arg(long, value_name = "SEQ", default_value_t = 1)]
    from: u64,
    /// Wait for new events, and carry on after a restart of the services.
    #[arg(long)]
    follow: bool,
    /// How to print each event.
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// The same as `--format json`.
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
    /// The Open Cybersecurity Schema Framework, as JSON.
    Ocsf,
}

pub fn run(args: Args) -> ExitCode {
    let (home, mut out) = (Home::from_env(), std::io::stdout());
    match args.action {
        Action::Tail(options) => client::execute(async {
            tokio::select! {
                status = tail(&home, options, &mut out) => status,
                () = hangup::stdout_closed() => Ok(ExitCode::SUCCESS),
            }
        }),
        Action::Verify(args) => client::execute(verify(&home, args, &mut out)),
        Action::Status { json } => client::execute(status(&home, json, &mut out)),
    }
}

/// A damaged event is named and passed over, and the exit status says that there was one.
async fn tail(home: &Home, mut options: Tail, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let (channel, follow, mut status) = (client::connect(home).await?, options.follow, ExitCode::SUCCESS);
    let read = async |channel: Channel| loop {
        let printed = print_events(channel.clone(), &mut options, out).await?;
        let Some((seq, why)) = printed.as_ref().err().and_then(damaged_event) else { return Ok(printed) };
        client::complain(why);
        (options.from, status) = (seq.saturating_add(1), ExitCode::from(client::FAILED));
    };
    client::persist(home, channel, follow, read).await?;
    Ok(status)
}

/// Its number, and the message that gives it.
fn damaged_event(status: &Status) -> Option<(u64, &str)> {
    let (number, _) = status.message().strip_prefix("event ")?.split_once(' ')?;
    (status.code() == Code::DataLoss).then_some((number.parse().ok()?, status.message()))
}

/// A filter further down the pipe may hide the event itself.
fn warn_if_missed(event: &Event) {
    if let Some(Kind::EventsMissed(missed)) = &event.kind {
        client::complain(&render::missed(missed));
    }
}

/// Prints one stream, and moves `options.from` past what it printed. The inner error is the stream's.
async fn print_events(
    channel: Channel,
    options: &mut Tail,
    out: &mut impl Write,
) -> anyhow::Result<Result<(), Status>> {
    let request = TailRequest {
        from_seq: options.from,
        run_id: options.run.clone().unwrap_or_default(),
        follow: options.follow,
        kinds: Vec::new(),
    };
    let mut audit = AuditClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    match if options.json { Format::Json } else { options.format } {
        Format::Text => print_each(audit.tail(request).await, options, out, |it| Ok((it.seq, render::text(&it)))).await,
        Format::Json => {
            let show = |event: Event| {
                warn_if_missed(&event);
                Ok((event.seq, render::json(&event)?))
            };
            print_each(audit.tail(request).await, options, out, show).await
        }
        Format::Ocsf => print_each(audit.tail_ocsf(request).await, options, out, |it| Ok((it.seq, it.json))).await,
    }
}

async fn print_each<T>(
    reply: Result<Response<Streaming<T>>, Status>,
    options: &mut Tail,
    out: &mut impl Write,
    show: impl Fn(T) -> anyhow::Result<(u64, String)>,
) -> anyhow::Result<Result<(), Status>> {
    let mut events = match reply {
        Ok(events) => events.into_inner(),
        Err(status) => return Ok(Err(status)),
    };
    loop {
        let (seq, line) = match client::next(&mut events, options.follow).await {
            Ok(Some(event)) => show(event)?,
            end => return Ok(end.map(drop)),
        };
        if !client::print(out, &line)? {
            return Ok(Ok(()));
        }
        options.from = seq.saturating_add(1);
    }
}

async fn status(home: &Home, json: bool, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let status = client::answer(AuditClient::new(client::connect(home).await?).status(StatusRequest {}).await)?;
    let StatusResponse { pruned_through_seq, head_seq, bytes, write_error, exporters, disk_free_bytes, disk_low } =
        &status;
    let mut lines =
        vec![format!("The log has events {} to {head_seq}, in {} KiB.", pruned_through_seq + 1, bytes >> 10)];
    lines.extend(disk_low.then(|| format!("Warning: {}.", render::disk_low(*disk_free_bytes))));
    lines.extend((!write_error.is_empty()).then(|| format!("It cannot be written: {write_error}.")));
    let rows = exporters.iter().cloned().map(|it| {
        [
            it.name,
            it.destination,
            it.exported_seq.to_string(),
            it.pending.to_string(),
            it.rejected.to_string(),
            it.error,
        ]
    });
    let header = ["EXPORTER", "TO", "THROUGH", "PENDING", "REJECTED", "ERROR"];
    lines.extend((!exporters.is_empty()).then(|| client::table(header, rows)));
    client::print(out, &if json { render::json(&status)? } else { lines.join("\n") })?;
    let is_well = write_error.is_empty() && exporters.iter().all(|exporter| exporter.error.is_empty());
    Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc;

    use super::*;
    use crate::doors::grpc::tests::{AUDITOR, Door, ended};

    /// A pipe whose reader gets the sequence number of each line.
    struct Seqs(mpsc::UnboundedSender<u64>);

    impl Write for Seqs {
        fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
            let seq = serde_json::from_slice::<serde_json::Value>(line).unwrap()["seq"].as_u64().unwrap();
            self.0.send(seq).map(|()| line.len()).map_err(|_| std::io::ErrorKind::BrokenPipe.into())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    #[tokio::test]
    async fn follow_resumes_after_a_restart_and_ends_quietly_with_its_reader() {
        let mut door = Door::open(Ok(AUDITOR));
        door.log.append(vec![ended("a", 1); 2]).await.unwrap();
        let (home, (out, mut seqs)) = (door.home.clone(), mpsc::unbounded_channel());
        let options = Tail { from: 2, follow: true, json: true, ..Tail::default() };
        let follower = std::thread::spawn(move || client::execute(tail(&home, options, &mut Seqs(out))));
        assert_eq!(seqs.recv().await, Some(2));

        door.stop();
        door.log.append(vec![ended("a", 1)]).await.unwrap();
        door.start(Ok(AUDITOR));
        assert_eq!(seqs.recv().await, Some(3));

        drop(seqs);
        door.log.append(vec![ended("a", 1)]).await.unwrap();
        assert_eq!(follower.join().unwrap(), ExitCode::SUCCESS);
    }

    #[tokio::test]
    async fn follow_does_not_retry_a_refusal() {
        let door = Door::open(Err("not you".into()));
        let error = tail(&door.home, Tail { follow: true, ..Tail::default() }, &mut Vec::new()).await.unwrap_err();
        assert_eq!(error.to_string(), "not you");
    }

    #[tokio::test]
    async fn verify_fails_once_an_event_is_removed() {
        let door = Door::open(Ok(AUDITOR));
        door.log.append(vec![ended("a", 1); 3]).await.unwrap();
        assert_eq!(verify(&door.home, verify::Args::default(), &mut Vec::new()).await.unwrap(), ExitCode::SUCCESS);
        rusqlite::Connection::open(door.home.log()).unwrap().execute_batch("DELETE FROM events WHERE seq = 2").unwrap();
        let mut out = Vec::new();
        assert_eq!(verify(&door.home, verify::Args::default(), &mut out).await.unwrap(), ExitCode::FAILURE);
        assert_eq!(out, b"The log is broken: event 2 is missing: event 3 is in its place.\n");
    }
}
