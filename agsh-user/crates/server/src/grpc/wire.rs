//! A connection as tonic takes it.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::server::Connected;

use crate::connection::{Caller, Connection};
use crate::grpc::authority_fix::AuthorityRewriter;

pub(crate) struct Wire {
    connection: Connection,
    /// Set only on the Unix socket, where clients send the socket's path as `:authority`. The bytes of a TCP
    /// connection, which anyone may open, reach h2 unchanged.
    rewriter: Option<AuthorityRewriter>,
}

impl From<Connection> for Wire {
    fn from(connection: Connection) -> Self {
        let rewriter = match connection.caller {
            Caller::Local(_) => Some(AuthorityRewriter::default()),
            Caller::Remote(_) => None,
        };
        Self { connection, rewriter }
    }
}

impl Connected for Wire {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        self.connection.caller.clone()
    }
}

impl AsyncRead for Wire {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let start = buf.filled().len();
        ready!(Pin::new(&mut self.connection).poll_read(cx, buf))?;
        if let Some(rewriter) = &mut self.rewriter {
            rewriter.mend(&mut buf.filled_mut()[start..]);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Wire {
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
