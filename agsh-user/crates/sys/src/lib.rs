//! Linux system calls that no safe crate wraps as agsh needs them, and the framing of messages.
//!
//! All of agsh's unsafe code outside the kernel is here.
#![expect(unsafe_code, reason = "this crate is the fence around it")]

pub mod activation;
pub mod attempts;
pub mod attributes;
pub mod bpf;
pub mod build_id;
pub mod clock;
pub mod command;
pub mod fd;
pub mod lease;
#[cfg(fuzzing)]
pub mod libfuzzer;
pub mod mapping;
pub mod memory;
pub mod mount;
pub mod namespace;
pub mod notify;
pub mod path;
pub mod peer;
pub mod process;
pub mod ring;
pub mod seccomp;
pub mod socket;
pub mod spawn;
pub mod stat;
pub mod subreaper;
pub mod tcp_peer;
pub mod terminal;
pub mod usage;
pub mod wipe;
pub mod wire;
