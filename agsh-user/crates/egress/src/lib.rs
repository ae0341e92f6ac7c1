//! A run's network access through the broker: its resolver, its proxy, its model gateway and the secrets.
#![forbid(unsafe_code)]

mod agent_refresh;
mod budget;
mod ca;
mod connection;
mod context;
mod credential;
mod decode;
mod dial;
mod dns;
mod eager;
mod exchange;
mod fetch;
mod gateway;
mod grpc;
mod hold;
mod java_store;
mod loans;
mod model;
mod oauth;
mod outgoing;
mod proxy;
mod renewal;
mod reply;
mod request;
mod request_log;
mod resolver;
mod run_egress;
pub mod scrub;
mod secrets;
mod shared;
mod sigv4;
mod single_flight;
mod trust;
mod vault;
mod websocket;

pub use crate::budget::Budget;
pub use crate::context::EgressBackend;
pub use crate::fetch::{Fetch, Fetched};
pub use crate::loans::{Loans, MAX_LOANS};
pub use crate::request::Fault;
pub use crate::run_egress::RunEgress;
pub use crate::scrub::Scrubber;
pub use crate::shared::Egress;
pub use crate::vault::Vault;
