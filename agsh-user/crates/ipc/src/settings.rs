//! The settings of `daemon.toml` as the broker gets them: validated, and with the files that they name already read.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use agsh_base::error::{Error, Result};
use agsh_policy::Origin;
use serde::{Deserialize, Serialize};

/// With this argument, `agsh-broker` receives a [`Network`] and [`Settings`], replies whether it can use them, and
/// exits.
pub const CHECK_ARGUMENT: &str = "check";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Settings {
    /// How long the services may be idle before they exit. With `None` they never do.
    pub idle_seconds: Option<u64>,
    pub retention: Retention,
    /// The destination of each exporter, by the exporter's name.
    pub exporters: BTreeMap<String, Destination>,
}

/// How much the log keeps. `None` means no limit.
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
    /// The CA certificates to trust, in PEM. With `None` the system's are trusted.
    pub authorities: Option<String>,
    /// The client certificate and key, for mutual TLS.
    pub identity: Option<Tls>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Rotation {
    pub path: PathBuf,
    pub max_bytes: u64,
    /// How many rotated files are kept beside the current one.
    pub keep: u32,
}

/// A certificate chain and its private key, both in PEM. The enforcer does not parse them.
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

/// The TCP addresses to serve. This is the enforcer's first message to a broker, and carries a listener for each
/// address.
#[derive(Default, Serialize, Deserialize)]
pub struct Network {
    pub addresses: Vec<(Protocol, SocketAddr)>,
    pub tls: Option<Tls>,
}

impl Network {
    /// Refuses any address but loopback unless TLS is configured.
    pub fn check(&self) -> Result<()> {
        if self.tls.is_some() {
            return Ok(());
        }
        for (_, address) in &self.addresses {
            if !address.ip().to_canonical().is_loopback() {
                return Err(Error::new(format!(
                    "{address} can be reached from other hosts, so it needs TLS; pass --tls-cert and --tls-key, or \
                     set them under [listen]"
                )));
            }
        }
        Ok(())
    }
}
