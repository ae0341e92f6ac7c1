//! The broker's state: it identifies callers, takes each call down one path, and writes the log.
//!
//! It runs without privileges. `agsh-server` puts its network interfaces in front of it.
#![forbid(unsafe_code)]

mod agent;
pub mod broker;
mod call;
mod chat;
mod compare;
pub mod control;
mod enforcer_client;
mod events;
mod explain;
mod fairness;
mod family;
mod identities;
mod idle;
mod ingest;
mod lifecycle;
mod manifest_info;
mod marks;
mod messages;
mod oversight;
mod pause;
mod people;
mod quota;
mod redact;
mod remote_peers;
mod requests;
mod restore;
mod retention;
mod run;
mod run_egress;
mod secrets;
mod status;
mod stored_launches;
mod summary;
mod term;
mod triggers;
mod upkeep;
mod watch;

pub use crate::chat::ChatSession;
pub use crate::control::{ControlApi, ControlError};
pub use crate::events::{EventStream, STREAMS_PER_USER};
pub use crate::fairness::{Holder, Quota, Share};
pub use crate::identities::logins::Session;
pub use crate::identities::tokens::RemotePeer;
pub use crate::idle::{OpenConnection, OpenConnections};
pub use crate::people::{Principal, Scope};
pub use crate::triggers::webhook::{MAX_BODY_BYTES, Proof};
pub use crate::watch::{News, RunDetails};
