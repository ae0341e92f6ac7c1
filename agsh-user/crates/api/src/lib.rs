//! What the broker and its clients share: the gRPC schema, the agent socket's messages and common formats.
#![forbid(unsafe_code)]

pub mod agent_socket;
pub mod async_socket;
pub mod async_wire;
pub mod chat_step;
pub mod constants;
pub mod device;
mod facts;
pub mod http;
pub mod json_shape;
pub mod model_allowlist;
pub mod pem;
pub mod proto;
pub mod render;
pub mod result_limit;
pub mod rules;
pub mod secret;
pub mod sse;
pub mod tls;
pub mod token;
pub mod verb_spec;
