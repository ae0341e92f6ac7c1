//! Accepts the traffic that a run's programs send to its gateway, and dispatches it as DNS, TLS or HTTP.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use agsh_base::error::{Context as _, Error, Result};
use agsh_common::marks::Marks;
use agsh_ipc::run::Tier;
use agsh_sys::tcp_peer::TcpPeer;
use aya::programs::SocketFilter;
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;

use crate::context::RunContext;
use crate::dns::{self, MAX_QUERY_BYTES};
use crate::proxy::{self, Proxy};
use crate::request::CLIENT_TIMEOUT;
use crate::requester::Requester;
use crate::resolver::Resolver;

/// The most TCP connections of a run that are served at once. Further ones wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 256;
/// The most UDP queries of a run that are served at once. Further ones wait in the socket's buffer.
const MAX_QUESTIONS: usize = 64;
/// The delay after a failure to accept or receive, which most likely means that the process is out of fds.
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// How long a connection waits for the worker to find its process. Its events then name none.
const FIND_TIMEOUT: Duration = Duration::from_secs(5);

/// Serves the gateway's TCP and UDP sockets for one run.
pub(crate) struct GatewayServer {
    pub run: Arc<RunContext>,
    pub resolver: Arc<Resolver>,
    pub proxy: Arc<Proxy>,
}

impl GatewayServer {
    /// Checks that the sockets from the worker are bound to the gateway's address, and serves them until the run ends.
    pub(crate) fn serve(self: &Arc<Self>, sockets: Vec<OwnedFd>) -> Result<()> {
        let expected = self.run.gateway.as_ref().map(|gateway| SocketAddr::V4(gateway.address));
        let check = |address: io::Result<SocketAddr>| match address {
            Ok(address) if Some(address) == expected => Ok(()),
            _ => Err(Error::new("the worker lent another socket than the gateway")),
        };
        let mut sockets = sockets.into_iter();
        if let Some(listener) = sockets.next().map(std::net::TcpListener::from) {
            check(listener.local_addr())?;
            let listener = listener
                .set_nonblocking(true)
                .and_then(|()| TcpListener::from_std(listener))
                .context("cannot take over a gateway")?;
            self.run.spawn(Arc::clone(self).accept(listener));
        }
        if let Some(socket) = sockets.next().map(std::net::UdpSocket::from) {
            check(socket.local_addr())?;
            let socket = socket
                .set_nonblocking(true)
                .and_then(|()| UdpSocket::from_std(socket))
                .context("cannot take over a gateway")?;
            self.run.spawn(Arc::clone(self).receive(Arc::new(socket)));
        }
        Ok(())
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        self.run.wait_for_loans().await;
        let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = Arc::clone(&slots).acquire_owned().await {
            match listener.accept().await {
                Ok((connection, peer)) => {
                    let server = Arc::clone(&self);
                    self.run.spawn(async move {
                        let requester = server.find_requester(&connection).await.unwrap_or_default();
                        let requester = Requester { marks: server.marks_of(peer), ..requester };
                        let _ = requester.during(server.serve_connection(connection)).await;
                        drop(permit);
                    });
                }
                Err(_) => tokio::time::sleep(RETRY_DELAY).await,
            }
        }
    }

    /// The kernel gives a marked process a source address that spells its marks.
    fn marks_of(&self, peer: SocketAddr) -> Marks {
        match self.run.tier {
            Tier::Bpf => Marks::of_source(peer.ip().into()),
            Tier::Landlock => Marks::default(),
        }
    }

    async fn find_requester(&self, connection: &TcpStream) -> Option<Requester> {
        let peer = TcpPeer::of(connection.local_addr().ok()?, connection.peer_addr().ok()?).ok()??;
        // In the Landlock tier, any local user can connect.
        if peer.uid != self.run.uid {
            return None;
        }
        tokio::time::timeout(FIND_TIMEOUT, self.run.backend.find_requester(peer.inode.into())).await.ok()?
    }

    async fn serve_connection(self: Arc<Self>, mut connection: TcpStream) -> io::Result<()> {
        const TLS_HANDSHAKE: u8 = 0x16;
        connection.set_nodelay(true)?;
        // The connection inherits the listener's socket filter, which would drop the RST that the kernel sends on
        // behalf of a closed client socket.
        let _ = SocketFilter::detach(&connection);
        let mut first = [0];
        tokio::time::timeout(CLIENT_TIMEOUT, connection.peek(&mut first)).await??;
        // Only the run can reach a gateway that has no password. Plain TLS and DNS cannot carry a password.
        let is_private = self.run.gateway.as_ref().is_some_and(|gateway| gateway.password.is_none());
        match first {
            [TLS_HANDSHAKE] if is_private => proxy::serve_tls(Arc::clone(&self.proxy), connection, None).await,
            // DNS over TCP starts with the high byte of the message's length.
            [0..=4] if is_private => loop {
                let len = usize::from(tokio::time::timeout(CLIENT_TIMEOUT, connection.read_u16()).await??);
                if len > MAX_QUERY_BYTES {
                    return Err(io::ErrorKind::InvalidData.into());
                }
                let mut query = vec![0; len];
                tokio::time::timeout(CLIENT_TIMEOUT, connection.read_exact(&mut query)).await??;
                let answer = dns::answer(&self.resolver, &query).await.ok_or(io::ErrorKind::InvalidData)?;
                let len = u16::try_from(answer.len()).map_err(io::Error::other)?;
                connection.write_all(&[&len.to_be_bytes()[..], &answer].concat()).await?;
            },
            _ => proxy::serve(Arc::clone(&self.proxy), connection).await,
        }
    }

    async fn receive(self: Arc<Self>, socket: Arc<UdpSocket>) {
        self.run.wait_for_loans().await;
        let slots = Arc::new(Semaphore::new(MAX_QUESTIONS));
        while let Ok(permit) = Arc::clone(&slots).acquire_owned().await {
            let mut query = Vec::with_capacity(MAX_QUERY_BYTES);
            match socket.recv_buf_from(&mut query).await {
                Ok((_, peer)) => {
                    let server = Arc::clone(&self);
                    let socket = Arc::clone(&socket);
                    self.run.spawn(async move {
                        let requester = Requester { marks: server.marks_of(peer), ..Requester::default() };
                        if let Some(answer) = requester.during(dns::answer(&server.resolver, &query)).await {
                            let _ = socket.send_to(&answer, peer).await;
                        }
                        drop(permit);
                    });
                }
                Err(_) => tokio::time::sleep(RETRY_DELAY).await,
            }
        }
    }
}
