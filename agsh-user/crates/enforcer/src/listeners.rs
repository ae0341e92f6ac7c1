//! The human door's TCP listeners. The enforcer only binds them and holds them open; the broker serves them.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd as _;
use std::os::unix::net::UnixStream;

use agsh_base::error::{Context as _, Result};
use agsh_base::home::Home;
use agsh_ipc::settings::{Network, Protocol};
use agsh_sys::wire;

pub(crate) struct Listeners {
    network: Network,
    sockets: Vec<TcpListener>,
}

/// A listener on every address is named by the host's name, which its certificate is likelier to have.
fn board_url(network: &Network) -> Option<String> {
    let (_, address) = network.addresses.iter().find(|(protocol, _)| *protocol == Protocol::Http)?;
    let scheme = if network.tls.is_some() { "https" } else { "http" };
    if !address.ip().is_unspecified() {
        return Some(format!("{scheme}://{address}"));
    }
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").ok()?;
    Some(format!("{scheme}://{}:{}", host.trim(), address.port()))
}

impl Listeners {
    /// Binds each address, and writes the bound addresses to a file. The floor reads that file, to keep every later run
    /// away from them.
    pub(crate) fn bind(mut network: Network, home: &Home) -> Result<Self> {
        network.check()?;
        let mut sockets = Vec::new();
        for (_, address) in &mut network.addresses {
            let socket = TcpListener::bind(*address).context(format_args!("cannot listen at {address}"))?;
            *address = socket.local_addr().context("cannot name a listener")?;
            sockets.push(socket);
        }
        let lines =
            network.addresses.iter().map(|(_, address)| format!("{}\n", SocketAddr::new(address.ip(), address.port())));
        let path = home.listeners();
        std::fs::write(&path, lines.collect::<Vec<_>>().concat())
            .context(format_args!("cannot write {}", path.display()))?;
        let path = home.board_url();
        std::fs::write(&path, board_url(&network).unwrap_or_default())
            .context(format_args!("cannot write {}", path.display()))?;
        Ok(Self { network, sockets })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.sockets.is_empty()
    }

    pub(crate) fn send_to(&self, broker: &UnixStream) -> std::io::Result<()> {
        wire::send_with(broker, &self.network, &self.sockets.iter().map(TcpListener::as_fd).collect::<Vec<_>>())
    }

    pub(crate) fn log_addresses(&self) {
        let scheme = if self.network.tls.is_some() { "https" } else { "http" };
        for (protocol, address) in &self.network.addresses {
            let what = if *protocol == Protocol::Http { "the board" } else { "gRPC" };
            tracing::info!("serving {what} at {scheme}://{address}");
        }
    }
}
