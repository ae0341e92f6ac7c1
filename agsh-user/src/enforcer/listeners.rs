//! The human door's TCP listeners. The enforcer only binds them and holds them open; the broker serves them.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd as _;
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};

use crate::error::{Doing as _, Error, Result};
use crate::home::Home;
use crate::settings::Tls;
use crate::wire;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    Http,
    Grpc,
}

/// What the operator asked for. It is the first message to a broker, and comes with a listener for each address.
#[derive(Default, Serialize, Deserialize)]
pub struct Network {
    pub addresses: Vec<(Protocol, SocketAddr)>,
    pub tls: Option<Tls>,
}

impl Network {
    pub fn check(&self) -> Result<()> {
        let is_exposed =
            |(_, address): &&(_, SocketAddr)| self.tls.is_none() && !address.ip().to_canonical().is_loopback();
        self.addresses.iter().find(is_exposed).map_or(Ok(()), |(_, address)| {
            Err(Error(format!(
                "{address} can be reached from other hosts, so it needs TLS; pass --tls-cert and --tls-key, or set them under [listen]"
            )))
        })
    }
}

pub struct Listeners {
    network: Network,
    sockets: Vec<TcpListener>,
}

impl Listeners {
    /// Also leaves the addresses where the floor of every later run takes them from.
    pub fn bind(mut network: Network, home: &Home) -> Result<Self> {
        network.check()?;
        let mut sockets = Vec::new();
        for (_, address) in &mut network.addresses {
            let socket = TcpListener::bind(*address).doing(format_args!("listen at {address}"))?;
            *address = socket.local_addr().doing("name a listener")?;
            sockets.push(socket);
        }
        let lines =
            network.addresses.iter().map(|(_, address)| format!("{}\n", SocketAddr::new(address.ip(), address.port())));
        let path = home.listeners();
        std::fs::write(&path, lines.collect::<Vec<_>>().concat()).doing(format_args!("write {}", path.display()))?;
        Ok(Self { network, sockets })
    }

    pub fn is_empty(&self) -> bool {
        self.sockets.is_empty()
    }

    pub fn hand_over(&self, broker: &UnixStream) -> std::io::Result<()> {
        wire::send_with(broker, &self.network, &self.sockets.iter().map(TcpListener::as_fd).collect::<Vec<_>>())
    }

    pub fn announce(&self) {
        let scheme = if self.network.tls.is_some() { "https" } else { "http" };
        for (protocol, address) in &self.network.addresses {
            let what = if *protocol == Protocol::Http { "the board" } else { "gRPC" };
            tracing::info!("serving {what} at {scheme}://{address}");
        }
    }
}
