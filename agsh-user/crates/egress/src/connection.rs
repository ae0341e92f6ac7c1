//! An open HTTP/1.1 or HTTP/2 connection to a server, and the pool in which a client's connections wait for reuse.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use agsh_base::error::{Context as _, Error};
use agsh_base::sync::lock;
use agsh_policy::Origin;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::header::{CONNECTION, COOKIE, HOST, HeaderValue, TE};
use hyper::{Request, Response, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::context::RunExecutor;
use crate::request::Body;

/// The buffer size of a connection in each direction. It also limits the size of a request's or a reply's headers.
pub(crate) const BUFFER_BYTES: usize = 128 << 10;
/// The names of the protocols in a TLS handshake.
pub(crate) const ALPN_HTTP1: &[u8] = b"http/1.1";
pub(crate) const ALPN_HTTP2: &[u8] = b"h2";
/// The most requests at once on one HTTP/2 connection of a client.
pub(crate) const MAX_STREAMS: u32 = 100;
/// How much of one reply an HTTP/2 server may send ahead of the client's reading. The broker holds that much.
const STREAM_WINDOW_BYTES: u32 = 1 << 20;

/// Keeps a connection open. Dropping the last guard closes the connection, even if the server never ends its reply.
pub(crate) type ConnectionGuard = Arc<Driver>;

/// The task that performs a connection's I/O. It is aborted on drop.
pub(crate) struct Driver(tokio::task::AbortHandle);

impl Drop for Driver {
    fn drop(&mut self) {
        self.0.abort();
    }
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

pub(crate) struct Connection {
    sender: Sender,
    pub guard: ConnectionGuard,
}

impl Connection {
    pub(crate) async fn http1(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<Self, Error> {
        let mut builder = http1::Builder::new();
        builder.max_buf_size(BUFFER_BYTES).title_case_headers(true);
        let (sender, driver) = builder.handshake(TokioIo::new(stream)).await.context("cannot start HTTP")?;
        let guard = Arc::new(Driver(tokio::spawn(driver.with_upgrades()).abort_handle()));
        Ok(Self { sender: Sender::Http1(sender), guard })
    }

    pub(crate) async fn http2(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        executor: RunExecutor,
    ) -> Result<Self, Error> {
        let mut builder = http2::Builder::new(executor);
        // The connection's window holds those of all streams, so that a reply that is not read stalls no other.
        builder
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(STREAM_WINDOW_BYTES * MAX_STREAMS)
            .max_header_list_size(u32::try_from(BUFFER_BYTES).unwrap_or(u32::MAX));
        let (sender, driver) = builder.handshake(TokioIo::new(stream)).await.context("cannot start HTTP/2")?;
        let guard = Arc::new(Driver(tokio::spawn(driver).abort_handle()));
        Ok(Self { sender: Sender::Http2(sender), guard })
    }

    pub(crate) fn is_http2(&self) -> bool {
        matches!(self.sender, Sender::Http2(_))
    }

    fn is_open(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => !sender.is_closed(),
            Sender::Http2(sender) => !sender.is_closed(),
        }
    }

    /// Sends `request`, which has a path and a `Host` header, in the form of this connection's protocol.
    pub(crate) async fn send(
        &mut self,
        origin: &Origin,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Error> {
        const FAILURE: &str = "cannot get a response from the server";
        match &mut self.sender {
            Sender::Http1(sender) => {
                let headers = request.headers_mut();
                headers.remove(TE);
                // An HTTP/2 client may send each cookie in a header of its own, which HTTP/1.1 does not allow.
                let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
                if cookies.len() > 1 {
                    let joined = HeaderValue::from_bytes(&cookies.join(&b"; "[..])).context(FAILURE)?;
                    headers.insert(COOKIE, joined);
                }
                sender.ready().await.context(FAILURE)?;
                sender.send_request(request).await.context(FAILURE)
            }
            Sender::Http2(sender) => {
                *request.uri_mut() = Uri::try_from(format!("{origin}{}", request.uri())).context(FAILURE)?;
                request.headers_mut().remove(HOST);
                request.headers_mut().remove(CONNECTION);
                sender.ready().await.context(FAILURE)?;
                sender.send_request(request).await.context(FAILURE)
            }
        }
    }
}

/// A connection to a server, with where it leads.
pub(crate) struct Upstream {
    pub connection: Connection,
    /// The address of the server, or of the site's proxy.
    pub address: SocketAddr,
    pub origin: Origin,
    pub is_direct: bool,
}

impl Upstream {
    /// Returns another handle on this connection, if it can carry several requests at once.
    pub(crate) fn share(&self) -> Option<Self> {
        let Sender::Http2(sender) = &self.connection.sender else { return None };
        let connection =
            Connection { sender: Sender::Http2(sender.clone()), guard: Arc::clone(&self.connection.guard) };
        Some(Self { connection, address: self.address, origin: self.origin.clone(), is_direct: self.is_direct })
    }
}

/// The connections to servers that are kept for one connection of a client. Clients never share a connection.
#[derive(Default)]
pub(crate) struct Pool {
    /// Whether the client speaks HTTP/2. Only then is HTTP/2 offered to a server.
    pub is_http2: bool,
    /// Held while a connection is made that may turn out to be HTTP/2, so that concurrent requests share it. The value
    /// says that a server has declined HTTP/2, after which each request dials for itself.
    pub dialing: tokio::sync::Mutex<bool>,
    /// Set when a request fails on a reused connection. The server may have closed it just as the request was sent.
    pub lost_connection: AtomicBool,
    kept: Mutex<Vec<Upstream>>,
}

impl Pool {
    pub(crate) fn new(is_http2: bool) -> Self {
        Self { is_http2, ..Self::default() }
    }

    /// Returns an open connection that `is_usable` accepts. An HTTP/1.1 connection leaves the pool.
    pub(crate) fn take(&self, is_usable: impl Fn(&Upstream) -> bool) -> Option<Upstream> {
        // An HTTP/1.1 client has read the last reply before it asks again, so its connection is about to be free.
        let is_free = |kept: &Upstream| match &kept.connection.sender {
            Sender::Http1(sender) if self.is_http2 => sender.is_ready(),
            _ => true,
        };
        let mut kept = lock(&self.kept);
        kept.retain(|kept| kept.connection.is_open());
        let index = kept.iter().position(|kept| is_free(kept) && is_usable(kept))?;
        Some(kept[index].share().unwrap_or_else(|| kept.remove(index)))
    }

    pub(crate) fn keep(&self, upstream: Upstream) {
        let most = if self.is_http2 { MAX_STREAMS as usize } else { 1 };
        let mut kept = lock(&self.kept);
        if kept.len() == most {
            kept.remove(0);
        }
        kept.push(upstream);
    }

    pub(crate) fn has_lost_connection(&self) -> bool {
        self.lost_connection.swap(false, Ordering::Relaxed)
    }
}
