//! The BPF programs, with one file for each group of related hooks.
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
