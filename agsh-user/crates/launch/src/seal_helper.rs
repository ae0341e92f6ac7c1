//! `agsh internal seal`: seals a child's manifest for the enforcer, as the run's user and outside its sandbox.

use std::os::unix::net::UnixStream;

use agsh_base::error::{Context as _, Result};
use agsh_base::home::Home;
use agsh_ipc::seal_request::SealRequest;
use agsh_manifest::child::seal_child;
use agsh_sys::wire;

/// Receives one request from the enforcer, and replies with the sealed manifest or the reason for refusing it.
pub fn seal(socket: &UnixStream) -> Result<()> {
    let SealRequest { user_home, home, parent, tier, grants, spawn } =
        wire::receive(socket).context("cannot read the request")?;
    let home = home.map_or_else(Home::from_env, |dir| Home::at(&dir));
    let reply = seal_child(spawn, (&parent, tier, &grants), &user_home, &home).map_err(|error| error.to_string());
    wire::send(socket, &reply).context("cannot answer the enforcer")
}
