//! Triggers, which start a user's stored launch on a schedule, a file change, a webhook or an event. Each trigger has
//! one loop that waits for its source, and one that starts its runs.

mod api;
mod arming;
mod depth;
mod firing;

pub(crate) mod service;
mod sources;
pub(crate) mod webhook;
