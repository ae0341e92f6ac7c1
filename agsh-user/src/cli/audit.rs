//! `agsh audit`: reads and checks the log, as a client of the gRPC service.

use std::io::Write;
use std::process::ExitCode;

use clap::builder::NonEmptyStringValueParser;
use tonic::Status;
use tonic::transport::Channel;

use super::client;
use crate::audit::render;
use crate::hangup;
use crate::home::Home;
use crate::proto::{TailRequest, VerifyRequest, audit_client::AuditClient};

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
    Verify {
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
}

pub fn run(args: Args) -> ExitCode {
    let (home, mut out) = (Home::from_env(), std::io::stdout());
    match args.action {
        Action::Tail(options) => client::execute(async {
            tokio::select! {
                result = tail(&home, options, &mut out) => result?,
                () = hangup::stdout_closed() => {}
            }
            Ok(ExitCode::SUCCESS)
        }),
        Action::Verify { json } => client::execute(verify(&home, json, &mut out)),
    }
}

async fn tail(home: &Home, mut options: Tail, out: &mut impl Write) -> anyhow::Result<()> {
    let (channel, follow) = (client::connect(home).await?, options.follow);
    client::persist(home, channel, follow, async |channel| print_events(channel, &mut options, out).await).await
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
    let mut events = match AuditClient::new(channel).tail(request).await {
        Ok(events) => events.into_inner(),
        Err(status) => return Ok(Err(status)),
    };
    loop {
        let event = match client::next(&mut events, options.follow).await {
            Ok(Some(event)) => event,
            end => return Ok(end.map(drop)),
        };
        let as_json = options.json || options.format == Format::Json;
        if !client::print(out, &if as_json { render::json(&event)? } else { render::text(&event) })? {
            return Ok(Ok(()));
        }
        options.from = event.seq.saturating_add(1);
    }
}

async fn verify(home: &Home, json: bool, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let report = AuditClient::new(client::connect(home).await?).verify(VerifyRequest {}).await;
    let report = client::answer(report)?;
    let line = if json {
        render::json(&report)?
    } else if report.intact {
        format!("The log is intact through event {}, whose hash is {}.", report.head_seq, report.head_hash)
    } else {
        format!("The log is broken: {}.", crate::text::printable(&report.problem))
    };
    client::print(out, &line)?;
    Ok(if report.intact { ExitCode::SUCCESS } else { ExitCode::FAILURE })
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
        let follower = std::thread::spawn(move || {
            client::execute(async { tail(&home, options, &mut Seqs(out)).await.map(|()| ExitCode::SUCCESS) })
        });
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
        assert_eq!(verify(&door.home, false, &mut Vec::new()).await.unwrap(), ExitCode::SUCCESS);
        rusqlite::Connection::open(door.home.log()).unwrap().execute_batch("DELETE FROM events WHERE seq = 2").unwrap();
        let mut out = Vec::new();
        assert_eq!(verify(&door.home, false, &mut out).await.unwrap(), ExitCode::FAILURE);
        assert_eq!(out, b"The log is broken: event 2 is missing: event 3 is in its place.\n");
    }
}
