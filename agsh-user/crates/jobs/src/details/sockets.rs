//! Arguments of the jobs on sockets.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Destination {
    /// The addresses are tried in order, and the first that connects is used.
    Tcp(Vec<SocketAddr>),
    Udp(Vec<SocketAddr>),
    /// The path of a Unix socket.
    Path(String),
    /// The name of an abstract Unix socket.
    Abstract(String),
}

/// A job on a socket. Data is base64-encoded in both directions.
#[derive(Serialize, Deserialize)]
pub enum SocketJob {
    /// Connects, and returns the socket's number and its peer's address.
    Open(Destination),
    /// Connects over TCP, and passes the socket's fd to the broker with the reply.
    Lend(Vec<SocketAddr>),
    /// Resolves the symlinks in the path of a Unix socket.
    RealPath(String),
    Send {
        socket: u64,
        data: String,
        end: bool,
    },
    /// Returns `None` if the peer has closed its side.
    Receive {
        socket: u64,
        max_bytes: usize,
        wait_millis: u64,
    },
    Close {
        socket: u64,
    },
}

/// A process of the run, as the worker sees it.
#[derive(Serialize, Deserialize)]
pub struct SocketHolder {
    pub name: String,
    /// As in [`crate::job::Done`].
    pub origin: u32,
    /// The worker's thread that started the process's topmost ancestor.
    pub thread: u32,
}
