//! The hooks, with a file for each family.
#![expect(clippy::needless_pass_by_value, reason = "aya passes each program its context by value")]

mod egress;
mod exec;
mod file;
mod gateway;
mod ioctl;
mod ip;
mod names;
mod path;
mod process;
mod system;
mod unix;
