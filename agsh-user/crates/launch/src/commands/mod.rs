//! The commands that need no gRPC client of their own: their flags and entry points.

pub mod check;
pub mod doctor;
pub mod init;
pub mod named_agent;
mod outcome;
pub mod plan;
pub mod run;
pub mod trust;
pub mod why;
