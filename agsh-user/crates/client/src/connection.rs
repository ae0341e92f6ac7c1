//! The gRPC connection to the human door, and the error handling that its commands share.

use std::error::Error as _;
use std::io::{self, ErrorKind};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use agsh_base::error::describe;
use agsh_base::exit_code::FAILED;
use agsh_base::home::Home;
use agsh_base::output::print_error;
use agsh_launch::services;
use anyhow::{Context as _, anyhow};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status, Streaming};

/// The size limit for a reply that is a list. Command lines and reasons can take a list past gRPC's default of 4 MiB.
pub(crate) const MAX_LIST_BYTES: usize = 256 << 20;
/// How often a stream is opened again while the services are down. Each attempt costs one failed `connect`.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(250);
/// Calls have no deadline, as long as the broker answers HTTP/2 pings. A call fails if the broker is silent for this
/// interval plus [`PING_TIMEOUT`], which is long enough for services that are just starting.
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(18);
/// Stream failures that are closer together than this count as one outage, and are reported once.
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
    // Connect here and not inside tonic, which would hide the cause of a failure under several layers of "transport
    // error".
    let mut stream = Some(UnixStream::connect(&path).await.map_err(|cause| match cause.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            anyhow!("no agsh service is listening at {}; start one with `agsh daemon`", path.display())
        }
        _ => anyhow::Error::new(cause).context(format!("cannot connect to {}", path.display())),
    })?);
    let connector = tower::service_fn(move |_| {
        std::future::ready(stream.take().map(TokioIo::new).ok_or(io::Error::from(ErrorKind::NotConnected)))
    });
    // HTTP/2 needs a URI, but this one is never resolved.
    let endpoint = Endpoint::from_static("http://localhost");
    let endpoint = endpoint.http2_keep_alive_interval(PING_INTERVAL).keep_alive_timeout(PING_TIMEOUT);
    endpoint.connect_with_connector(connector).await.context(CLOSED)
}

const CLOSED: &str = "the agsh service closed the connection: it has stopped, or you have too many open";

/// Converts the status of a failed call into an error for the user.
pub(crate) fn to_error(status: &Status) -> anyhow::Error {
    // A status has a source only if it was made on the client side, from a failure of the connection.
    let mut causes = std::iter::successors(status.source(), |&cause| cause.source());
    if causes.any(|cause| cause.downcast_ref().is_some_and(hyper::Error::is_timeout)) {
        return anyhow!(
            "agsh's broker has not answered for {} s: it is stopped or stuck, and may still do what was asked. \
             Runs stay confined. Restart the services",
            (PING_INTERVAL + PING_TIMEOUT).as_secs()
        );
    }
    if status.source().is_some() {
        return anyhow!(CLOSED);
    }
    match status.code() {
        Code::NotFound | Code::FailedPrecondition => NegativeAnswer(status.message().into()).into(),
        _ => anyhow!("{}", status.message()),
    }
}

/// The request was valid, but its object does not exist or is in the wrong state. The command exits with 1 and not 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct NegativeAnswer(String);

/// Returns the message of a reply, or an error for the user.
pub(crate) fn into_result<T>(reply: Result<Response<T>, Status>) -> anyhow::Result<T> {
    reply.map(Response::into_inner).map_err(|status| to_error(&status))
}

/// Returns the next item of a stream. With `follow`, the end of the stream is an error.
pub(crate) async fn next<T>(stream: &mut Streaming<T>, follow: bool) -> Result<Option<T>, Status> {
    match stream.message().await? {
        None if follow => Err(Status::unavailable("the agsh service ended the stream")),
        item => Ok(item),
    }
}

/// Calls `read`, which consumes one stream and returns the stream's failure as its inner error. With `follow`, a
/// transient failure is retried: this waits for the services, and calls `read` again with a new channel.
pub(crate) async fn read_stream(
    home: &Home,
    mut channel: Channel,
    follow: bool,
    mut read: impl AsyncFnMut(Channel) -> anyhow::Result<Result<(), Status>>,
) -> anyhow::Result<()> {
    let mut last_break: Option<Instant> = None;
    loop {
        let Err(status) = read(channel).await? else { return Ok(()) };
        let is_transient = status.source().is_some()
            || matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal);
        if !(follow && is_transient) {
            return Err(to_error(&status));
        }
        let is_new_outage = last_break.is_none_or(|last| last.elapsed() > OUTAGE_WINDOW);
        last_break = Some(Instant::now());
        if is_new_outage {
            print_error(&format!("{}; waiting to resume", to_error(&status)));
        }
        // Do not start the services. Someone stopped them, and a reader should not undo that.
        channel = reconnect(|| connect_if_running(home)).await;
    }
}

/// Waits for the next broker, by repeating `attempt` until it succeeds.
pub(crate) async fn reconnect<T, F: Future<Output = anyhow::Result<T>>>(attempt: impl Fn() -> F) -> T {
    loop {
        tokio::time::sleep(RECONNECT_INTERVAL).await;
        if let Ok(connected) = attempt().await {
            return connected;
        }
    }
}

pub(crate) fn single_threaded_runtime() -> anyhow::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start a runtime")
}

/// Runs `work` to completion on a single-threaded runtime.
pub(crate) fn block_on<T>(work: impl Future<Output = T>) -> anyhow::Result<T> {
    Ok(single_threaded_runtime()?.block_on(work))
}

/// Runs a command to completion. If it fails, prints the error and returns the matching exit status.
pub fn execute(command: impl Future<Output = anyhow::Result<ExitCode>>) -> ExitCode {
    // The worker thread drives the connection, so that ping replies are read even while the command is blocked on its
    // output.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    runtime.context("cannot start a runtime").and_then(|runtime| runtime.block_on(command)).unwrap_or_else(|error| {
        print_error(&describe(error.as_ref()));
        if error.is::<NegativeAnswer>() { ExitCode::FAILURE } else { ExitCode::from(FAILED) }
    })
}
