//! A connection to the human door, and the identity of its peer.

use std::io;
use std::os::fd::{AsFd as _, BorrowedFd};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use agsh_api::http::{ACCEPT_RETRY_DELAY, bearer_token};
use agsh_base::fairness::{Holder, Quota, QuotaPermit};
use agsh_broker::{ControlApi, ControlError, OpenConnection, OpenConnections, Principal, RemotePeer};
use axum::http::{HeaderMap, header};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixListener;
use tokio::sync::mpsc;
use tokio::time::Sleep;

/// Enough for one command-line client for each of many parallel runs.
pub(crate) const CONNECTIONS_PER_USER: usize = 128;
/// Half the usual limit on fds. Runs and the log need the rest.
const CONNECTIONS: usize = 512;

/// How long a TCP connection may stay open without authenticating.
pub(super) const AUTH_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) enum Caller {
    /// A peer on the Unix socket: the principal that its kernel credentials identify, or why it is refused.
    Local(Result<Principal, ControlError>),
    /// A TCP peer, which authenticates each request separately.
    Remote(Arc<Remote>),
}

pub(crate) struct Remote {
    pub peer: RemotePeer,
    /// The SHA-256 of the client certificate, if the client authenticated with one in the TLS handshake.
    pub certificate: OnceLock<[u8; 32]>,
    /// Whether any request on the connection has been authenticated.
    is_authenticated: AtomicBool,
}

impl Remote {
    pub(crate) fn new(peer: RemotePeer) -> Self {
        Self { peer, certificate: OnceLock::new(), is_authenticated: AtomicBool::new(false) }
    }

    /// Returns `result` unchanged. If it is `Ok`, exempts the connection from [`AUTH_TIMEOUT`].
    pub(crate) fn record_auth<T>(&self, result: Result<T, ControlError>) -> Result<T, ControlError> {
        result.inspect(|_| self.is_authenticated.store(true, Ordering::Relaxed))
    }

    /// Authenticates a request by its bearer token or, if it has no `Authorization` header, by the client certificate.
    pub(crate) async fn bearer(&self, control: &ControlApi, headers: &HeaderMap) -> Result<Principal, ControlError> {
        if let Some(fingerprint) = self.certificate.get()
            && !headers.contains_key(header::AUTHORIZATION)
        {
            return self.record_auth(control.authenticate_certificate(&self.peer, fingerprint).await);
        }
        let secret = bearer_token(headers).ok_or_else(|| {
            ControlError::Unauthenticated("send `authorization: Bearer TOKEN`; `agsh identity token` issues one".into())
        })?;
        self.record_auth(control.authenticate_token(&self.peer, secret).await)
    }
}

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(crate) struct Connection {
    stream: Box<dyn Stream>,
    pub caller: Caller,
    auth_deadline: Pin<Box<Sleep>>,
    _share: QuotaPermit,
    _idle_exit_guard: Option<OpenConnection>,
}

impl Connection {
    pub(crate) fn new(stream: impl Stream + 'static, caller: Caller, share: QuotaPermit) -> Self {
        Self {
            stream: Box::new(stream),
            caller,
            auth_deadline: Box::pin(tokio::time::sleep(AUTH_TIMEOUT)),
            _share: share,
            _idle_exit_guard: None,
        }
    }

    /// Returns the stream, or a timeout error if a TCP peer has not authenticated within [`AUTH_TIMEOUT`].
    fn stream(&mut self, cx: &mut Context<'_>) -> io::Result<Pin<&mut dyn Stream>> {
        let is_unauthenticated =
            matches!(&self.caller, Caller::Remote(remote) if !remote.is_authenticated.load(Ordering::Relaxed));
        if is_unauthenticated && self.auth_deadline.as_mut().poll(cx).is_ready() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(Pin::new(&mut *self.stream))
    }
}

/// Accepts connections on a Unix socket in a new task. `identify` finds the principal at the other end of each.
pub(crate) fn local(
    listener: UnixListener,
    open_connections: OpenConnections,
    identify: impl Fn(BorrowedFd<'_>) -> Result<Principal, ControlError> + Send + 'static,
) -> mpsc::Receiver<Connection> {
    let (sender, connections) = mpsc::channel(1);
    let quota = Quota::new(CONNECTIONS_PER_USER, CONNECTIONS);
    tokio::spawn(async move {
        while let Ok(slot) = sender.reserve().await {
            let (accepted, guard) =
                std::future::poll_fn(|cx| open_connections.accept_connection(|| listener.poll_accept(cx))).await;
            match accepted {
                // Charge the quota to the peer's uid, because peers that are refused as principals use fds too.
                Ok((stream, _)) => {
                    let Some(share) = stream.peer_cred().ok().and_then(|peer| quota.take(Holder::User(peer.uid())))
                    else {
                        tracing::debug!("closed a connection over the limit");
                        continue;
                    };
                    let caller = Caller::Local(identify(stream.as_fd()));
                    slot.send(Connection { _idle_exit_guard: Some(guard), ..Connection::new(stream, caller, share) });
                }
                Err(cause) => {
                    tracing::warn!("cannot accept a connection: {cause}");
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
        }
    });
    connections
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.stream(cx)?.poll_read(cx, buf)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.stream(cx)?.poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(cx)?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(cx)?.poll_shutdown(cx)
    }
}
