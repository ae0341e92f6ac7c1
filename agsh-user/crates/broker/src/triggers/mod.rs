//! Triggers: what each user has, and how they add and remove them. Each has a task that waits for its occasions,
//! and one that fires it.

mod api;
mod arming;
mod clock;
mod depth;
mod firing;
mod schedule;

pub(crate) mod service;
mod sources;
mod store;
pub(crate) mod webhook;
mod when;
