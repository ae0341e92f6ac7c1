//! What the operator's `daemon.toml` asks of the broker, once it is checked and its files are read.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use agsh_base::error::{Error, Result};
use agsh_policy::Origin;
use serde::{Deserialize, Serialize};

/// With this argument, `agsh-broker` receives a [`Network`] and [`Settings`], says whether it could use them, and exits.
pub const CHECK_ARGUMENT: &str = "check";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Settings {
    /// How long the services may have nothing to do before they exit. `None` is for ever.
    pub idle_seconds: Option<u64>,
    pub retention: Retention,
    /// By name.
    pub exporters: BTreeMap<String, Destination>,
}

/// What the log keeps. `None` is no limit.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Retention {
    pub max_age_seconds: Option<u64>,
    pub max_bytes: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Destination {
    Otlp(Collector),
    File(Rotation),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Collector {
    pub origin: Origin,
    pub headers: BTreeMap<String, String>,
    /// In PEM. Without them the system's are trusted.
    pub authorities: Option<String>,
    /// What this host shows as a client.
    pub identity: Option<Tls>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Rotation {
    pub path: PathBuf,
    pub max_bytes: u64,
    /// How many full files stay beside the present one.
    pub keep: u32,
}

/// Two files in PEM, which the enforcer does not look into.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tls {
    pub certificates: String,
    pub key: String,
}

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
            Err(Error::new(format!(
                "{address} can be reached from other hosts, so it needs TLS; pass --tls-cert and --tls-key, or set them under [listen]"
            )))
        })
    }
}
