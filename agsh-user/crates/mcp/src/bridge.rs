//! Forwards the MCP server's calls to the broker, over the agent door.
//!
//! A call has no timeout as long as the broker keeps sending heartbeats. Every other wait for the broker ends after
//! [`HEARTBEAT_TIMEOUT_SECONDS`], unless the broker answers that it is busy.

use std::io;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Mutex;
use std::time::Duration;

use agsh_api::agent_socket::{
    BUSY, Greeting, HEARTBEAT_INTERVAL, MAX_CALLS_AT_ONCE, Outcome, QUEUED, Reply, Request, SILENT_ERROR,
    SMALL_REQUEST_BYTES, check_arguments,
};
use agsh_api::async_socket::Socket;
use agsh_api::verb_spec::{Object, VerbSpec};
use agsh_base::sync::lock;
use agsh_base::text;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, SemaphorePermit, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::verbs::{Client, ProgressSender, Verbs};

/// How long to wait for any message from the broker. This is five heartbeat intervals.
const HEARTBEAT_TIMEOUT_SECONDS: u32 = 10;
/// How long to retry connecting while the services are down, for example during a restart.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// A client of the broker's agent door.
pub struct Bridge {
    socket: PathBuf,
    /// An idle connection, kept for reuse by the next request.
    idle: Mutex<Option<Socket>>,
    changes: watch::Sender<()>,
    /// These three semaphores limit concurrent requests, so that excess ones wait here without using a connection.
    /// Token checks have their own, because unauthenticated clients can trigger them.
    calls: Semaphore,
    lists: Semaphore,
    tokens: Semaphore,
    /// The most recent reason why the broker was unreachable. Setting it fails all queued requests at once, so that
    /// they do not each wait for a full timeout in turn.
    outage: watch::Sender<String>,
}

/// Why a request got no reply from the broker.
enum BridgeError {
    /// The broker is down or unresponsive. It did not receive the request.
    Unreachable(String),
    /// The broker rejected this process, or the request could not be sent.
    Refused(String),
    /// The broker stopped responding. It may have received the request.
    TimedOut,
    /// The broker closed the connection. It may have received the request.
    Disconnected(io::Error),
}

fn timeout_message() -> String {
    format!("{SILENT_ERROR} for {HEARTBEAT_TIMEOUT_SECONDS} s, and may be stopped")
}

impl BridgeError {
    fn describe(&self) -> String {
        match self {
            Self::Unreachable(why) | Self::Refused(why) => why.clone(),
            Self::TimedOut => timeout_message(),
            Self::Disconnected(error) => format!("agsh's services stopped before they answered ({error})"),
        }
    }

    fn describe_for_call(&self) -> String {
        let effect = match self {
            Self::Unreachable(_) | Self::Refused(_) => "the call was not made",
            Self::TimedOut | Self::Disconnected(_) => "the call may have taken effect",
        };
        format!("{}; {effect}", self.describe())
    }
}

/// Awaits `future`, or returns `None` after [`HEARTBEAT_TIMEOUT_SECONDS`]. The timeout is counted in one-second steps,
/// so that any period in which this process was itself paused counts as only one second.
async fn with_heartbeat_timeout<T>(future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    for _ in 0..HEARTBEAT_TIMEOUT_SECONDS {
        if let Ok(output) = timeout(Duration::from_secs(1), &mut future).await {
            return Some(output);
        }
    }
    None
}

/// Awaits `permit`, and meanwhile reports the call's progress as queued.
async fn wait_in_queue<T>(permit: impl Future<Output = T>, progress: Option<&ProgressSender>) -> T {
    let mut permit = pin!(permit);
    loop {
        if let Ok(granted) = timeout(HEARTBEAT_INTERVAL, &mut permit).await {
            return granted;
        }
        if let Some(progress_sender) = progress {
            progress_sender.send_replace(QUEUED.into());
        }
    }
}

impl Bridge {
    /// Connects to the broker. Fails unless the broker recognizes this process as part of a run.
    pub async fn open(socket: PathBuf) -> Result<Self, String> {
        let bridge = Self {
            socket,
            idle: Mutex::default(),
            changes: watch::Sender::new(()),
            calls: Semaphore::new(MAX_CALLS_AT_ONCE),
            lists: Semaphore::new(1),
            tokens: Semaphore::new(1),
            outage: watch::Sender::default(),
        };
        let known = bridge.request(&bridge.lists, &Request::Watch { known: None }).await?;
        tokio::spawn(watch_verbs(bridge.socket.clone(), known, bridge.changes.clone()));
        Ok(bridge)
    }

    /// Acquires one of `permits`, and then returns it with the idle connection or a new one.
    async fn acquire_connection<'a>(
        &self,
        permits: &'a Semaphore,
    ) -> Result<(Option<SemaphorePermit<'a>>, Socket), BridgeError> {
        let mut outage = self.outage.subscribe();
        let permit = tokio::select! {
            biased;
            _ = outage.changed() => return Err(BridgeError::Unreachable(self.outage.borrow().clone())),
            permit = permits.acquire() => permit.ok(),
        };
        let idle = lock(&self.idle).take();
        // A zero-length write fails if the broker has closed the connection since the last request.
        if let Some(connection) = idle
            && nix::unistd::write(&connection, &[]).is_ok()
        {
            return Ok((permit, connection));
        }
        let connection = connect(&self.socket).await.inspect_err(|error| self.record_outage(error))?;
        Ok((permit, connection))
    }

    fn record_outage(&self, error: &BridgeError) {
        if matches!(error, BridgeError::Unreachable(_) | BridgeError::TimedOut) {
            self.outage.send_replace(error.describe());
        }
    }

    /// Keeps the connection for reuse if the request succeeded, and otherwise records any outage.
    fn finish<T>(&self, connection: Socket, answer: Result<T, BridgeError>) -> Result<T, BridgeError> {
        match &answer {
            Ok(_) => {
                lock(&self.idle).get_or_insert(connection);
            }
            Err(error) => self.record_outage(error),
        }
        answer
    }

    /// Sends a request that the broker answers immediately, and returns the reply.
    async fn request<T: DeserializeOwned>(&self, permits: &Semaphore, request: &Request) -> Result<T, String> {
        let (_permit, connection) = self.acquire_connection(permits).await.map_err(|error| error.describe())?;
        let answer = with_heartbeat_timeout(exchange(&connection, request)).await.unwrap_or(Err(BridgeError::TimedOut));
        self.finish(connection, answer).map_err(|error| error.describe())
    }

    async fn try_call(&self, request: &Request, progress: Option<&ProgressSender>) -> Result<Outcome, BridgeError> {
        let (_permit, connection) = wait_in_queue(self.acquire_connection(&self.calls), progress).await?;
        // Send and receive concurrently: the broker reads a large request only once it has capacity for it, and sends
        // heartbeats until then.
        let sent = async { connection.send(request).await.map_err(|error| send_error(&error)) };
        let outcome =
            tokio::try_join!(biased; sent, receive_outcome(&connection, progress)).map(|((), outcome)| outcome);
        self.finish(connection, outcome)
    }
}

fn send_error(error: &io::Error) -> BridgeError {
    BridgeError::Refused(format!("cannot send the request to agsh's services ({error})"))
}

async fn exchange<T: DeserializeOwned>(connection: &Socket, request: &Request) -> Result<T, BridgeError> {
    connection.send(request).await.map_err(|error| send_error(&error))?;
    connection.receive().await.map_err(BridgeError::Disconnected)
}

async fn receive_outcome(broker: &Socket, progress: Option<&ProgressSender>) -> Result<Outcome, BridgeError> {
    loop {
        let reply = with_heartbeat_timeout(broker.receive())
            .await
            .ok_or(BridgeError::TimedOut)?
            .map_err(BridgeError::Disconnected)?;
        match (reply, progress) {
            (Reply::Progress(message), Some(progress_sender)) => {
                progress_sender.send_replace(message);
            }
            (Reply::Progress(_), None) => {}
            (Reply::Done(outcome), _) => return Ok(outcome),
        }
    }
}

/// Connects and reads the broker's greeting. Returns `None` on timeout.
async fn connect_once(socket: &Path) -> Option<io::Result<(Socket, Greeting)>> {
    with_heartbeat_timeout(async {
        let connection = Socket::connect(socket).await?;
        let greeting = connection.receive().await?;
        Ok((connection, greeting))
    })
    .await
}

/// Returns whether the broker recognizes this process as part of a run. Returns false if the services are not running,
/// since there is then no run to join.
pub async fn is_in_a_run(socket: &Path) -> Result<bool, String> {
    match connect_once(socket).await.ok_or_else(timeout_message)? {
        Ok((_, Ok(()))) => Ok(true),
        Ok((_, Err(why))) => Ok(why == BUSY),
        Err(_) => Ok(false),
    }
}

/// Returns the messages of the denials in this process's run since the last time that anyone asked.
pub async fn new_denials(socket: &Path) -> Result<Vec<String>, String> {
    let connection = connect(socket).await.map_err(|error| error.describe())?;
    let exchange = async {
        connection.send(&Request::Denials).await?;
        connection.receive().await
    };
    with_heartbeat_timeout(exchange).await.ok_or_else(timeout_message)?.map_err(|error| error.to_string())
}

/// Connects to the broker. Retries for [`CONNECT_TIMEOUT`] while it is down, and indefinitely while it is busy.
async fn connect(socket: &Path) -> Result<Socket, BridgeError> {
    let mut deadline = Instant::now() + CONNECT_TIMEOUT;
    loop {
        match connect_once(socket).await.ok_or_else(|| BridgeError::Unreachable(timeout_message()))? {
            Ok((connection, Ok(()))) => return Ok(connection),
            Ok((_, Err(why))) if why == BUSY => deadline = Instant::now() + CONNECT_TIMEOUT,
            Ok((_, Err(why))) => return Err(BridgeError::Refused(why)),
            Err(_) if Instant::now() < deadline => {}
            Err(error) => {
                return Err(BridgeError::Unreachable(format!(
                    "agsh's services are not answering at {} ({error}); the run is still confined",
                    socket.display()
                )));
            }
        }
        sleep(RETRY_INTERVAL).await;
    }
}

/// Notifies `changes` whenever the run's verbs change. Reconnects if the services restart.
async fn watch_verbs(socket: PathBuf, mut known: Vec<String>, changes: watch::Sender<()>) {
    loop {
        let request = Request::Watch { known: Some(known.clone()) };
        let watch = async { exchange(&connect(&socket).await?, &request).await };
        match watch.await {
            Ok(verbs) => {
                known = verbs;
                changes.send_replace(());
            }
            Err(_) => sleep(10 * RETRY_INTERVAL).await,
        }
    }
}

impl Verbs for Bridge {
    async fn list(&self) -> Result<Vec<VerbSpec>, String> {
        self.request(&self.lists, &Request::List).await
    }

    async fn verify_token(&self, token: &str) -> Result<(), String> {
        if token.len() > SMALL_REQUEST_BYTES / 2 {
            return Err("that is too long to be a token".into());
        }
        self.request(&self.tokens, &Request::Vouch { token: token.into() }).await?
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    async fn call(
        &self,
        verb: String,
        arguments: Object,
        Client { name, limit }: Client,
        progress: Option<ProgressSender>,
    ) -> Outcome {
        if let Err(why) = check_arguments(&arguments) {
            return Outcome::error(why);
        }
        let request = Request::Call {
            verb,
            arguments,
            progress: progress.is_some(),
            result_limit: limit,
            client: text::clip(&name),
        };
        self.try_call(&request, progress.as_ref())
            .await
            .unwrap_or_else(|error| Outcome::error(error.describe_for_call()))
    }
}
