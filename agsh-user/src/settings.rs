//! What the operator's `daemon.toml` asks of the broker, once it is checked and its files are read.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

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
    pub origin: crate::policy::Origin,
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
