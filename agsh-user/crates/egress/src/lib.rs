//! A run's network access through the broker: its resolver, its proxy, its model gateway and the secrets.
#![forbid(unsafe_code)]

mod budget;
mod ca;
mod connection;
mod context;
mod decode;
mod dial;
mod dns;
mod eager;
mod exchange;
mod fetch;
mod gateway;
mod grpc;
mod model;
mod outgoing;
mod proxy;
mod reply;
mod request;
mod resolver;
mod run_egress;
pub mod scrub;
mod secrets;
mod shared;
mod trust;
mod websocket;

pub use crate::budget::Budget;
pub use crate::context::EgressBackend;
pub use crate::fetch::{Fetch, Fetched};
pub use crate::request::Fault;
pub use crate::run_egress::RunEgress;
pub use crate::scrub::Scrubber;
pub use crate::secrets::Vault;
pub use crate::shared::Egress;
