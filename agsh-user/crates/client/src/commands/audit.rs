//! `agsh audit`: reads and checks the log, as a client of the gRPC service.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use agsh_api::constants::MAX_EVENT_BYTES;
use agsh_api::proto::audit_client::AuditClient;
use agsh_api::proto::event::Kind;
use agsh_api::proto::{Event, StatusRequest, StatusResponse, TailRequest};
use agsh_api::render;
use agsh_base::exit_code::FAILED;
use agsh_base::home::Home;
use agsh_base::{output, text};
use agsh_mcp::hangup;
use clap::builder::NonEmptyStringValueParser;
use tonic::transport::Channel;
use tonic::{Code, Response, Status, Streaming};

use crate::commands::verify::{self, verify};
use crate::connection;
use crate::event_filter::RunFilter;

/// The size limit for one streamed message. Escaping as JSON can turn each byte of an event into six.
const MAX_MESSAGE_BYTES: usize = 7 * MAX_EVENT_BYTES;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print events in order, one per line.
    Tail(Tail),
    /// Check the hash chain and its signatures. Exits with 0 if the log is intact, 1 if it is not, and 2 on an error.
    Verify(verify::Args),
    /// Show the state of the log and the progress of its exporters. Exits with 1 if writing or an export is failing.
    Status {
        /// Print the result as a JSON object.
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args, Default)]
pub struct Tail {
    /// Print only the events of this run.
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    pub run: Option<String>,
    /// Only events of these kinds, such as `kernel_denied`. Can be repeated.
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    pub kind: Vec<String>,
    /// Only events about this: a path or a URL with all that is beneath it, a file's name, or a host.
    #[arg(long, value_name = "TARGET", value_parser = parse_target)]
    pub target: Option<String>,
    /// Only denials, and what a run that observes would have been denied.
    #[arg(long)]
    pub denied: bool,
    #[command(flatten)]
    pub filter: RunFilter,
    /// Start at this sequence number.
    #[arg(long, value_name = "SEQ", default_value_t = 1)]
    pub from: u64,
    /// Wait for new events, and continue after a restart of the services.
    #[arg(long)]
    pub follow: bool,
    /// How to print each event.
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
    /// The same as `--format json`.
    #[arg(long, conflicts_with = "format")]
    pub json: bool,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
    /// The Open Cybersecurity Schema Framework, as JSON.
    Ocsf,
}

/// Makes a relative path absolute. Events have real paths, so links are resolved if the file exists.
fn parse_target(target: &str) -> Result<String, String> {
    if target.is_empty() {
        return Err("write a path, a file's name, a host or a URL".into());
    }
    if target.contains("://") || !(target.contains('/') || [".", ".."].contains(&target)) {
        return Ok(target.into());
    }
    let path =
        Path::new(target).canonicalize().or_else(|_| std::path::absolute(target)).map_err(|error| error.to_string())?;
    Ok(text::from_os(agsh_sys::path::normalize(&path)))
}

pub(crate) fn run(args: Args) -> ExitCode {
    let home = Home::from_env();
    let mut out = std::io::stdout();
    match args.action {
        Action::Tail(options) => connection::execute(async {
            tokio::select! {
                status = tail(&home, options, &mut out) => status,
                () = hangup::stdout_closed() => Ok(ExitCode::SUCCESS),
            }
        }),
        Action::Verify(args) => connection::execute(verify(&home, args, &mut out)),
        Action::Status { json } => connection::execute(status(&home, json, &mut out)),
    }
}

/// Prints events. A damaged event is reported and skipped, and the exit status is then 2.
pub async fn tail(home: &Home, mut options: Tail, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let channel = connection::connect(home).await?;
    let follow = options.follow;
    let mut status = ExitCode::SUCCESS;
    let read = async |channel: Channel| loop {
        let printed = print_events(channel.clone(), &mut options, out).await?;
        let Some((seq, why)) = printed.as_ref().err().and_then(damaged_event) else { return Ok(printed) };
        output::print_error(why);
        options.from = seq.saturating_add(1);
        status = ExitCode::from(FAILED);
    };
    connection::read_stream(home, channel, follow, read).await?;
    Ok(status)
}

/// If `status` reports a damaged event, returns the event's sequence number and the message.
fn damaged_event(status: &Status) -> Option<(u64, &str)> {
    if status.code() != Code::DataLoss {
        return None;
    }
    let (number, _) = status.message().strip_prefix("event ")?.split_once(' ')?;
    Some((number.parse().ok()?, status.message()))
}

/// Reports missed events on standard error too, because a filter later in the pipeline may drop the event itself.
fn warn_if_missed(event: &Event) {
    if let Some(Kind::EventsMissed(missed)) = &event.kind {
        output::print_error(&render::missed(missed));
    }
}

/// Prints one stream of events, and advances `options.from` past each one so that a retry resumes there. A failure of
/// the stream is the inner error.
async fn print_events(
    channel: Channel,
    options: &mut Tail,
    out: &mut impl Write,
) -> anyhow::Result<Result<(), Status>> {
    let request = TailRequest {
        from_seq: options.from,
        run_id: options.run.clone().unwrap_or_default(),
        follow: options.follow,
        kinds: options.kind.clone(),
        target: options.target.clone().unwrap_or_default(),
        denied: options.denied,
        ..options.filter.to_request()?
    };
    let mut audit = AuditClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let format = if options.json { Format::Json } else { options.format };
    match format {
        Format::Text => print_each(audit.tail(request).await, options, out, |it| Ok((it.seq, render::text(&it)))).await,
        Format::Json => {
            let show = |event: Event| {
                warn_if_missed(&event);
                Ok((event.seq, output::json(&event)?))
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
        let (seq, line) = match connection::next(&mut events, options.follow).await {
            Ok(Some(event)) => show(event)?,
            Ok(None) => return Ok(Ok(())),
            Err(status) => return Ok(Err(status)),
        };
        if !output::print(out, &line)? {
            return Ok(Ok(()));
        }
        options.from = seq.saturating_add(1);
    }
}

async fn status(home: &Home, json: bool, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let status =
        connection::into_result(AuditClient::new(connection::connect(home).await?).status(StatusRequest {}).await)?;
    let StatusResponse { pruned_through_seq, head_seq, bytes, write_error, exporters, disk_free_bytes, disk_low } =
        &status;
    let mut lines =
        vec![format!("The log has events {} to {head_seq}, in {} KiB.", pruned_through_seq + 1, bytes >> 10)];
    if *disk_low {
        lines.push(format!("Warning: {}.", render::disk_low(*disk_free_bytes)));
    }
    if !write_error.is_empty() {
        lines.push(format!("It cannot be written: {write_error}."));
    }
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
    if !exporters.is_empty() {
        lines.push(output::table(header, rows));
    }
    output::print(out, &if json { output::json(&status)? } else { lines.join("\n") })?;
    let is_healthy = write_error.is_empty() && exporters.iter().all(|exporter| exporter.error.is_empty());
    Ok(if is_healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
