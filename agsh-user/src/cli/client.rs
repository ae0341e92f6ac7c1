//! What the commands that use the human door share.

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use anyhow::{Context as _, anyhow};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};

use crate::home::Home;
use crate::text;

/// The exit status of a command that could not do its work. 1 is kept for an answer of "no".
const FAILED: u8 = 2;

/// Connects to the services' gRPC socket, starting them first if the caller may.
pub async fn connect(home: &Home) -> anyhow::Result<Channel> {
    if let Ok(channel) = dial(home).await {
        return Ok(channel);
    }
    super::services::ensure(home)?;
    dial(home).await
}

/// Connects to services that are already running.
pub async fn dial(home: &Home) -> anyhow::Result<Channel> {
    let path = home.grpc_socket();
    // Connected here, since tonic buries the cause of a failure under several layers of "transport error".
    let mut stream = Some(UnixStream::connect(&path).await.map_err(|cause| match cause.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            anyhow!("no agsh service is listening at {}; start one with `agsh daemon`", path.display())
        }
        _ => anyhow!("cannot connect to {}: {cause}", path.display()),
    })?);
    let once = tower::service_fn(move |_| {
        std::future::ready(stream.take().map(TokioIo::new).ok_or(io::Error::from(ErrorKind::NotConnected)))
    });
    // HTTP/2 needs a URI, but nothing looks this one up.
    Endpoint::from_static("http://localhost").connect_with_connector(once).await.context(CLOSED)
}

const CLOSED: &str = "the agsh service closed the connection: it has stopped, or you have too many open";

/// A failed call, as a person should read it.
pub fn failure(status: &Status) -> anyhow::Error {
    // Only a status made on this side, from a failure of the connection, has a source.
    if std::error::Error::source(status).is_some() { anyhow!(CLOSED) } else { anyhow!("{}", status.message()) }
}

/// Runs a command to its end, and reports its error.
pub fn execute(command: impl Future<Output = anyhow::Result<ExitCode>>) -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start a runtime");
    runtime.and_then(|runtime| runtime.block_on(command)).unwrap_or_else(|error| {
        complain(&format!("{error:#}"));
        ExitCode::from(FAILED)
    })
}

/// Writes a line to standard error.
pub fn complain(message: &str) {
    // There is nowhere to report that this failed.
    let _ = print(&mut io::stderr(), &format!("agsh: {}", text::printable(message)));
}

/// Writes an error of agsh's own, whose lines are its own too, to standard error.
pub fn report(error: &anyhow::Error) {
    let lines: Vec<_> = format!("{error:#}").lines().map(text::printable).collect();
    let _ = print(&mut io::stderr(), &format!("agsh: {}", lines.join("\n")));
}

/// Lines of aligned columns, one for each row whatever its cells hold.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows = rows.into_iter().map(|row| row.map(|cell| text::printable(&cell)));
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        // Not the formatter's padding, which panics at a width over 65,535.
        let cells =
            row.iter().zip(widths).map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.chars().count()));
        cells.collect::<Vec<_>>().join("  ").trim_end_matches(' ').to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Writes a line, and returns whether anyone is still reading. A closed pipe is not an error: `head` closes it.
pub fn print(out: &mut impl io::Write, line: &str) -> anyhow::Result<bool> {
    match out.write_all(format!("{line}\n").as_bytes()) {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write the output"),
    }
}
