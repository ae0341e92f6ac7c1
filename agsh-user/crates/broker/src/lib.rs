//! The broker's core: it authenticates callers, authorizes and runs verb calls, and writes the log.
//!
//! The broker runs without privileges. `agsh-server` puts the network interfaces in front of this crate.
#![forbid(unsafe_code)]

mod agent_door;
mod attest;
mod broker;
mod call;
mod call_quota;
mod changes;
mod chat;
mod compare;
mod connections;
pub mod control;
mod enforcer_client;
mod error;
mod events;
mod execs;
mod explain;

mod floor;
mod identities;
mod idle;
mod ingest;
mod kernel_events;
mod lifecycle;
mod loans;
mod log_entry;
mod log_readers;
mod log_scan;
mod maintenance;
mod manifest_info;
mod marks;
mod messages;
mod observing;
mod pause;
mod peers;
mod policy_watch;
mod principal;
mod random;
mod requests;
mod restore;
mod retention;
mod run;
mod run_control;
mod run_egress;
mod run_setup;
mod run_table;
mod search;
mod secrets;
mod servers;
mod signing;
mod signing_state;
mod startup;
mod status;
mod stored_launches;
mod summary;
mod switch_state;
mod switches;
mod tool_pins;
mod triggers;
mod usage_source;
mod watch;

pub use crate::chat::api::ChatSession;
pub use crate::connections::{OpenConnection, OpenConnections};
pub use crate::control::ControlApi;
pub use crate::error::ControlError;
pub use crate::identities::logins::Session;
pub use crate::log_readers::{EventStream, STREAMS_PER_USER};
pub use crate::principal::{Principal, RemotePeer, Scope};
pub use crate::search::{EventSearch, Show};
pub use crate::startup::serve;
pub use crate::triggers::webhook::{MAX_BODY_BYTES, WebhookAuth};
pub use crate::watch::{BoardUpdate, RunDetails};
