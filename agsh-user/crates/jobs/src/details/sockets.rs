//! Arguments of the jobs on sockets.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Destination {
    /// The first address that answers is taken.
    Tcp(Vec<SocketAddr>),
    Udp(Vec<SocketAddr>),
    Path(String),
    Abstract(String),
}

/// Data is in base64.
#[derive(Serialize, Deserialize)]
pub enum SocketJob {
    /// Gives the socket's number and its peer.
    Open(Destination),
    /// Connects, and hands the socket to the broker with the answer.
    Lend(Vec<SocketAddr>),
    RealPath(String),
    Send {
        socket: u64,
        data: String,
        end: bool,
    },
    /// Gives `None` if the peer has closed its side.
    Receive {
        socket: u64,
        max_bytes: usize,
        wait_millis: u64,
    },
    Close {
        socket: u64,
    },
}
