//! Accepts connections, and ties each to the person who made it.

use std::io;
use std::os::fd::AsFd as _;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tonic::transport::server::Connected;
use tonic::{Request, Status};

use super::authority::Mender;
use super::quota::{Quota, Share};
use crate::broker::control::{Control, Person};

/// Room for a command beside each of many parallel runs.
pub const CONNECTIONS_PER_USER: usize = 128;
/// Half the usual limit on descriptors; runs and the log need the rest.
const CONNECTIONS: usize = 512;
/// `accept` fails for want of descriptors or memory, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Who made a connection, or why they may not use it.
#[derive(Clone)]
pub struct Caller(Result<Person, String>);

pub struct Connection {
    stream: UnixStream,
    caller: Caller,
    mender: Mender,
    _share: Share,
}

/// The person behind a request.
pub fn person<T>(request: &Request<T>) -> Result<Person, Status> {
    let caller = request.extensions().get::<Caller>().ok_or_else(|| Status::permission_denied("unknown caller"))?;
    caller.0.clone().map_err(Status::permission_denied)
}

/// Passes connections to `admitted` for as long as it is open.
pub async fn accept(listener: UnixListener, broker: Arc<dyn Control>, admitted: mpsc::Sender<Connection>) {
    let quota = Quota::new(CONNECTIONS_PER_USER, CONNECTIONS);
    while let Ok(place) = admitted.reserve().await {
        match listener.accept().await {
            // The quota goes by the kernel's uid, since those who are not a person hold descriptors too.
            Ok((stream, _)) => {
                let Some(share) = stream.peer_cred().ok().and_then(|peer| quota.take(peer.uid())) else {
                    tracing::debug!("closed a gRPC connection over the limit");
                    continue;
                };
                let caller = Caller(broker.person(stream.as_fd()));
                place.send(Connection { stream, caller, mender: Mender::default(), _share: share });
            }
            Err(cause) => {
                tracing::warn!("cannot accept a gRPC connection: {cause}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

impl Connected for Connection {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        self.caller.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let start = buf.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        self.mender.mend(&mut buf.filled_mut()[start..]);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
