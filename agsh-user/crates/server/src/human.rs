//! Starts the servers of the human door, on the Unix socket and on each TCP listener.

use std::os::fd::OwnedFd;

use agsh_base::error::Result;
use agsh_broker::ControlApi;
use agsh_ipc::settings::{Network, Protocol};
use tokio::net::UnixListener;
use tokio::sync::mpsc;

use crate::chat::turn::Chats;
use crate::connection::{self, Connection};
use crate::http::state::ListenerState;
use crate::tcp::Listener;
use crate::{grpc, http};

/// Takes over the TCP listeners that the enforcer has bound. An unusable certificate fails here, before the services
/// report that they are ready.
pub(crate) fn listeners(Network { addresses, tls }: Network, sockets: Vec<OwnedFd>) -> Result<Vec<Listener>> {
    let take_over = |((protocol, _), socket)| Listener::new(protocol, socket, tls.as_ref());
    addresses.into_iter().zip(sockets).map(take_over).collect()
}

pub(crate) fn open(local: UnixListener, network: Vec<Listener>, control: &ControlApi) {
    let broker = control.clone();
    tokio::spawn(serve_grpc(
        connection::local(local, control.open_connections(), move |peer| broker.local_principal(peer)),
        control.clone(),
    ));
    for listener in network {
        let protocol = listener.protocol;
        let port = listener.port;
        let has_tls = listener.has_tls();
        let connections = listener.connections(control.clone());
        let control = control.clone();
        match protocol {
            Protocol::Grpc => tokio::spawn(serve_grpc(connections, control)),
            Protocol::Http => tokio::spawn(http::serve(
                connections,
                ListenerState { control, port, has_tls, chats: Chats::default() },
            )),
        };
    }
}

async fn serve_grpc(connections: mpsc::Receiver<Connection>, control: ControlApi) {
    if let Err(error) = grpc::serve(connections, control).await {
        // Exit, so that the enforcer restarts the broker.
        tracing::error!("the gRPC door failed: {error}");
        std::process::exit(1);
    }
}
