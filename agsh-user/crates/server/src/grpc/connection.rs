//! Adapts a [`Connection`] to the traits that tonic requires.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::server::Connected;

use crate::connection::{Caller, Connection};
use crate::grpc::authority_fix::AuthorityRewriter;

pub(crate) struct GrpcConnection {
    connection: Connection,
    /// Set only on the Unix socket, where clients send the socket's path as `:authority`. The bytes of a TCP
    /// connection, which anyone may open, reach h2 unchanged.
    rewriter: Option<AuthorityRewriter>,
}

impl From<Connection> for GrpcConnection {
    fn from(connection: Connection) -> Self {
        let rewriter = match connection.caller {
            Caller::Local(_) => Some(AuthorityRewriter::default()),
            Caller::Remote(_) => None,
        };
        Self { connection, rewriter }
    }
}

impl Connected for GrpcConnection {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        self.connection.caller.clone()
    }
}

impl AsyncRead for GrpcConnection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let start = buf.filled().len();
        ready!(Pin::new(&mut self.connection).poll_read(cx, buf))?;
        if let Some(rewriter) = &mut self.rewriter {
            rewriter.rewrite(&mut buf.filled_mut()[start..]);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for GrpcConnection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.connection).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection).poll_shutdown(cx)
    }
}
