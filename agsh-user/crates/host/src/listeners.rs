//! The part of the floor that denies runs access to agsh's own TCP listeners.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};

use agsh_base::home::Home;
use agsh_common::net::flag::{CONNECT, LISTEN};
use agsh_policy::error::Error;
use agsh_policy::{Author, Block, Kind, List, Rule};
use agsh_sys::tcp_peer;

const REASON: &str = "agsh's board and gRPC listeners are for people";

/// Returns the deny rules for the listeners that the services have open, if there are any.
pub(crate) fn denies(home: &Home) -> Result<Option<List>, Error> {
    let path = home.listeners();
    let text = match std::fs::read_to_string(&path) {
        Ok(text) => text,
        // Skipping an unreadable file is safe, because the enforcer can always read it and applies the floor again.
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => return Ok(None),
        Err(cause) => return Err(Error::unreadable(&path, cause)),
    };
    let malformed = |problem: String| Error::Invalid(format!("{} is malformed: {problem}", path.display()));
    let mut rules = Vec::new();
    for line in text.lines() {
        let listener = line.parse::<SocketAddr>().map_err(|error| malformed(error.to_string()))?;
        let mut blocks = Vec::new();
        for host in hosts(listener.ip().to_canonical())? {
            blocks.extend(
                Block::parse(&format!("tcp://{host}:{}", listener.port()), CONNECT | LISTEN).map_err(malformed)?,
            );
        }
        rules.push(Rule {
            text: format!("tcp://{listener}"),
            patterns: Vec::new(),
            blocks,
            ..Rule::built_in(&path, REASON)
        });
    }
    // `Author::InUse` keeps these rules out of the hash, since the listeners are not part of a manifest's meaning.
    Ok((!rules.is_empty()).then(|| List::new(Kind::NetDeny, Author::InUse, rules)))
}

/// Returns the local addresses at which a listener bound to `address` is reachable. The same port on other hosts is not
/// denied.
fn hosts(address: IpAddr) -> Result<Vec<String>, Error> {
    let written = |address: IpAddr| if address.is_ipv4() { address.to_string() } else { format!("[{address}]") };
    if !address.is_unspecified() {
        return Ok(vec![written(address)]);
    }
    let own = tcp_peer::own_addresses().map_err(|error| Error::Invalid(error.to_string()))?;
    let others = own.filter(|own| !own.is_loopback()).map(written);
    Ok(["127.0.0.0/8".into(), "[::1]".into()].into_iter().chain(others).collect())
}
