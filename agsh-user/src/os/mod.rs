//! What Linux says of time, processes and connections, through safe calls. The unsafe ones are in `sys`.

pub mod clock;
pub mod hangup;
pub mod path;
pub mod peer;
mod stat;
pub mod tcp_peer;
pub mod usage;
