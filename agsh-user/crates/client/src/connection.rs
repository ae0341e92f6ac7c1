//! What the commands that use the human door share.

use std::io::{self, ErrorKind};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use agsh_base::exit_code::FAILED;
use agsh_base::home::Home;
use agsh_base::output::print_error;
use agsh_launch::services;
use anyhow::{Context as _, anyhow};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status, Streaming};

/// A list grows with its command lines and reasons, past the 4 MiB that a gRPC client accepts by default.
pub(crate) const MAX_LIST_BYTES: usize = 256 << 20;
/// How often `--follow` looks for a service that has gone. A try costs one failed `connect`.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(250);
/// A call lasts for as long as the broker answers pings, and a broker that is silent for the sum of these has failed it.
/// That leaves time for services that are just starting.
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(18);
/// Breaks of a stream that come closer together than this are reported once.
const OUTAGE_WINDOW: Duration = Duration::from_secs(5);

/// Connects to the services' gRPC socket, starting them first if the caller may.
pub(crate) async fn connect(home: &Home) -> anyhow::Result<Channel> {
    if let Ok(channel) = connect_if_running(home).await {
        return Ok(channel);
    }
    services::ensure(home)?;
    connect_if_running(home).await
}

/// Connects to services that are already running.
pub(crate) async fn connect_if_running(home: &Home) -> anyhow::Result<Channel> {
    let path = home.grpc_socket();
    // Connected here, since tonic buries the cause of a failure under several layers of "transport error".
    let mut stream = Some(UnixStream::connect(&path).await.map_err(|cause| match cause.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            anyhow!("no agsh service is listening at {}; start one with `agsh daemon`", path.display())
        }
        _ => anyhow!("cannot connect to {}: {cause}", path.display()),
    })?);
    let connector = tower::service_fn(move |_| {
        std::future::ready(stream.take().map(TokioIo::new).ok_or(io::Error::from(ErrorKind::NotConnected)))
    });
    // HTTP/2 needs a URI, but nothing looks this one up.
    let endpoint = Endpoint::from_static("http://localhost");
    let endpoint = endpoint.http2_keep_alive_interval(PING_INTERVAL).keep_alive_timeout(PING_TIMEOUT);
    endpoint.connect_with_connector(connector).await.context(CLOSED)
}

const CLOSED: &str = "the agsh service closed the connection: it has stopped, or you have too many open";

/// A failed call, as a person should read it.
pub(crate) fn to_error(status: &Status) -> anyhow::Error {
    // Only a status made on this side, from a failure of the connection, has a source.
    let mut causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    match status.code() {
        _ if causes.any(|cause| cause.downcast_ref().is_some_and(hyper::Error::is_timeout)) => anyhow!(
            "agsh's broker has not answered for {} s: it is stopped or stuck, and may still do what was asked. \
             Runs stay confined. Restart the services",
            (PING_INTERVAL + PING_TIMEOUT).as_secs()
        ),
        _ if std::error::Error::source(status).is_some() => anyhow!(CLOSED),
        Code::NotFound | Code::FailedPrecondition => NegativeAnswer(status.message().into()).into(),
        _ => anyhow!("{}", status.message()),
    }
}

/// The service understood, and there is no such thing or it is not in that state.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct NegativeAnswer(String);

pub(crate) fn into_result<T>(reply: Result<Response<T>, Status>) -> anyhow::Result<T> {
    reply.map(Response::into_inner).map_err(|status| to_error(&status))
}

/// The next item of a stream, which with `follow` ought never to end.
pub(crate) async fn next<T>(stream: &mut Streaming<T>, follow: bool) -> Result<Option<T>, Status> {
    match stream.message().await? {
        None if follow => Err(Status::unavailable("the agsh service ended the stream")),
        item => Ok(item),
    }
}

/// Has `read` take a stream to its end, whose error is the inner one. With `follow`, a stream that breaks for a
/// passing reason is read again once the services are back.
pub(crate) async fn read_stream(
    home: &Home,
    mut channel: Channel,
    follow: bool,
    mut read: impl AsyncFnMut(Channel) -> anyhow::Result<Result<(), Status>>,
) -> anyhow::Result<()> {
    let mut last_break: Option<Instant> = None;
    loop {
        let Err(status) = read(channel).await? else { return Ok(()) };
        let is_transient = std::error::Error::source(&status).is_some()
            || matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal);
        if !(follow && is_transient) {
            return Err(to_error(&status));
        }
        if last_break.replace(Instant::now()).is_none_or(|last| last.elapsed() > OUTAGE_WINDOW) {
            print_error(&format!("{}; waiting to resume", to_error(&status)));
        }
        channel = loop {
            tokio::time::sleep(RECONNECT_INTERVAL).await;
            // Only dials: someone stopped the services, and a reader should not bring them back.
            if let Ok(channel) = connect_if_running(home).await {
                break channel;
            }
        };
    }
}

/// Waits for `work` on this thread.
pub(crate) fn block_on<T>(work: impl Future<Output = T>) -> anyhow::Result<T> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start a runtime")?;
    Ok(runtime.block_on(work))
}

/// Runs a command to its end, and reports its error.
pub fn execute(command: impl Future<Output = anyhow::Result<ExitCode>>) -> ExitCode {
    // The connection has a thread of its own, so that it reads the answers to its pings while the output is blocked.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    runtime.context("cannot start a runtime").and_then(|runtime| runtime.block_on(command)).unwrap_or_else(|error| {
        print_error(&agsh_base::error::describe(error.as_ref()));
        if error.is::<NegativeAnswer>() { ExitCode::FAILURE } else { ExitCode::from(FAILED) }
    })
}
