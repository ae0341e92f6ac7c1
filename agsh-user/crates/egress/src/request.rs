//! What all lookups and HTTP requests have in common: where they come from, their bodies, and how they fail.

use std::time::Duration;

use agsh_base::error::Error;
use agsh_policy::Decision;
use bytes::Bytes;
use futures_util::FutureExt as _;
use futures_util::future::BoxFuture;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt as _, Limited};
use hyper::StatusCode;
use hyper::body::Frame;
use tokio::sync::mpsc;

/// How long a client may take to send its request, and how long an idle client connection stays open.
pub(crate) const CLIENT_TIMEOUT: Duration = Duration::from_mins(2);

/// How long a tunnel or a WebSocket stays open after the client has closed its side.
pub(crate) const HALF_CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// The error that is logged for a lookup or request that was cancelled before it finished.
pub(super) const ABANDONED: &str = "it was abandoned";

pub type Body = BoxBody<Bytes, Box<dyn std::error::Error + Send + Sync>>;

/// The sending half of a streamed [`Body`].
pub(super) type BodySender = mpsc::Sender<Result<Frame<Bytes>, Box<dyn std::error::Error + Send + Sync>>>;

/// Why a lookup or a request failed. No message contains a secret or a value from a URL's query.
#[derive(Debug)]
pub enum Fault {
    Denied(Box<Decision>),
    /// The request is malformed.
    Invalid(String),
    /// The run is over a limit.
    Busy(String),
    /// The name has no address.
    Unknown(String),
    TimedOut(String),
    Failed(String),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl Fault {
    pub(super) fn run_ended() -> Self {
        Self::Failed("the run has ended".into())
    }

    pub(super) fn status(&self) -> StatusCode {
        match self {
            Self::Denied(_) => StatusCode::FORBIDDEN,
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
            Self::Busy(_) => StatusCode::TOO_MANY_REQUESTS,
            Self::TimedOut(_) => StatusCode::GATEWAY_TIMEOUT,
            Self::Unknown(_) | Self::Failed(_) => StatusCode::BAD_GATEWAY,
        }
    }

    pub fn message(&self) -> &str {
        match self {
            Self::Denied(decision) => &decision.message,
            Self::Invalid(text)
            | Self::Busy(text)
            | Self::Unknown(text)
            | Self::TimedOut(text)
            | Self::Failed(text) => text,
        }
    }
}

/// Reads a client's body. Returns `None` if it is over `max_bytes`, breaks off, or takes longer than
/// [`CLIENT_TIMEOUT`].
///
/// The future is boxed because rustc cannot prove it `Send` inside an `async fn` that is later spawned.
pub(crate) fn read_whole(body: Body, max_bytes: usize) -> BoxFuture<'static, Option<Bytes>> {
    let read = tokio::time::timeout(CLIENT_TIMEOUT, Limited::new(body, max_bytes).collect());
    read.map(|read| Some(read.ok()?.ok()?.to_bytes())).boxed()
}

/// Awaits `work`, but fails once `progress` has stayed the same for `idle_seconds`.
pub(crate) async fn unless_idle<T>(
    idle_seconds: u64,
    progress: impl Fn() -> u64,
    work: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    let mut work = std::pin::pin!(work);
    loop {
        let before = progress();
        match tokio::time::timeout(Duration::from_secs(idle_seconds), &mut work).await {
            Ok(result) => return result,
            Err(_) if progress() > before => {}
            Err(_) => return Err(Fault::TimedOut(format!("the server said nothing for {idle_seconds} s"))),
        }
    }
}

/// Where a lookup or request came from. `Resolver` and `Proxy` mean that one of the run's programs made it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Via {
    Resolver,
    Proxy,
    Verb,
    Model,
    /// A message to a remote MCP server.
    Server,
    /// The broker's own request for a new OAuth token.
    Refresh,
}

impl Via {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Resolver => "resolver",
            Self::Proxy => "proxy",
            Self::Verb => "verb",
            Self::Model => "model",
            Self::Server => "server",
            Self::Refresh => "refresh",
        }
    }
}
