//! The unprivileged service: it knows who is calling, takes each call down one path, and writes the log.

pub mod agent;
pub mod control;
