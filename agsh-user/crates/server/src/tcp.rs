//! Accepts the human door's TCP connections, and performs their TLS handshakes.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use agsh_api::http::ACCEPT_RETRY_DELAY;
use agsh_api::tls::{self, GRPC};
use agsh_base::error::{Context as _, Result};
use agsh_base::fairness::{Quota, QuotaPermit};
use agsh_base::hash::sha256;
use agsh_broker::ControlApi;
use agsh_ipc::settings::{Protocol, Tls};
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;

use crate::connection::{AUTH_TIMEOUT, Caller, Connection, Remote};

/// The limit for one remote address or, for local peers, one user. A browser opens six connections.
const CONNECTIONS_PER_PEER: usize = 64;
/// The limit for each listener. It is separate from the Unix socket's, so that unauthenticated peers cannot crowd out
/// local clients.
const CONNECTIONS: usize = 256;
/// How long a connection is idle before the kernel sends TCP keepalive probes.
const KEEPALIVE_SECONDS: u32 = 60;

pub(crate) struct Listener {
    pub protocol: Protocol,
    pub port: u16,
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
}

impl Listener {
    pub(crate) fn new(protocol: Protocol, socket: OwnedFd, tls: Option<&Tls>) -> Result<Self> {
        let socket = std::net::TcpListener::from(socket);
        let port = socket.local_addr().context("cannot name a listener")?.port();
        socket.set_nonblocking(true).context("cannot take over a listener")?;
        let socket = TcpListener::from_std(socket).context("cannot take over a listener")?;
        let tls = tls.map(|tls| acceptor(protocol, tls)).transpose()?;
        Ok(Self { protocol, port, socket, tls })
    }

    pub(crate) fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub(crate) fn connections(self, control: ControlApi) -> mpsc::Receiver<Connection> {
        let (sender, connections) = mpsc::channel(1);
        tokio::spawn(async move {
            let quota = Quota::new(CONNECTIONS_PER_PEER, CONNECTIONS);
            while !sender.is_closed() {
                match self.accept(&control, &quota).await {
                    Ok(Some((stream, caller, share))) => {
                        tokio::spawn(set_up_connection(stream, self.tls.clone(), caller, share, sender.clone()));
                    }
                    Ok(None) => tracing::debug!("closed a connection over the limit"),
                    Err(error) => {
                        tracing::warn!("{error}");
                        tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                    }
                }
            }
        });
        connections
    }

    /// Accepts one connection. Returns `None`, and closes it, if its peer is over the quota.
    async fn accept(&self, control: &ControlApi, quota: &Quota) -> Result<Option<(TcpStream, Caller, QuotaPermit)>> {
        let (stream, peer_address) = self.socket.accept().await.context("cannot accept a connection")?;
        let local_address = stream.local_addr().context("cannot name a connection")?;
        let control = control.clone();
        let identified = tokio::task::spawn_blocking(move || control.remote_peer(local_address, peer_address)).await;
        let (peer, holder) = identified.context("cannot identify a caller")?;
        Ok(quota.take(holder).map(|share| (stream, Caller::Remote(Arc::new(Remote::new(peer))), share)))
    }
}

async fn set_up_connection(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    caller: Caller,
    share: QuotaPermit,
    sender: mpsc::Sender<Connection>,
) {
    // These fail only if the connection is already closed.
    let _ = stream.set_nodelay(true);
    let _ = setsockopt(&stream, sockopt::KeepAlive, &true);
    let _ = setsockopt(&stream, sockopt::TcpKeepIdle, &KEEPALIVE_SECONDS);
    let connection = match tls {
        None => Connection::new(stream, caller, share),
        Some(tls) => {
            let Ok(Ok(stream)) = tokio::time::timeout(AUTH_TIMEOUT, tls.accept(stream)).await else { return };
            if let (Caller::Remote(remote), Some([leaf, ..])) = (&caller, stream.get_ref().1.peer_certificates()) {
                remote.certificate.get_or_init(|| sha256(&[leaf]));
            }
            Connection::new(stream, caller, share)
        }
    };
    let _ = sender.send(connection).await;
}

fn acceptor(protocol: Protocol, tls: &Tls) -> Result<TlsAcceptor> {
    tls::acceptor(&tls.certificates, &tls.key, if protocol == Protocol::Grpc { GRPC } else { "http/1.1" })
}
