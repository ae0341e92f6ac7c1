//! What a trigger is: its condition, when its schedule is due, and the file that keeps it. The broker runs triggers.
#![forbid(unsafe_code)]

pub mod clock;
pub mod schedule;
pub mod store;
pub mod when;
