//! What the enforcer and a new worker exchange while the sandbox is built.

use std::net::SocketAddrV4;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::account::Account;
use crate::capacity::Capacity;
use crate::rules::Rules;
use crate::run::{RunId, Tier};

/// Comes with the line to the caller, the listener for the broker, the ending file, and then, if there are
/// any, a [`Parent`] and a [`Gateway`].
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub run: RunId,
    pub account: Account,
    pub rules: Rules,
    /// As in the sealed manifest.
    pub private: Vec<PathBuf>,
    pub kept: Vec<PathBuf>,
    /// The host's.
    pub capacity: Capacity,
    pub tier: Tier,
    /// For a kernel on which no hook was seen to deny them.
    pub filters_user_namespaces: bool,
    pub terminal: bool,
    pub is_child: bool,
    pub gateway: Option<SocketAddrV4>,
}

/// Comes with a descriptor of each private directory that is a tmpfs.
#[derive(Serialize, Deserialize)]
pub struct Prepared {
    /// The run's `/proc/self/mountinfo`.
    pub mountinfo: ByteBuf,
    pub not_enforced: Vec<String>,
}
