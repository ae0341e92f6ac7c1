//! Linux system calls that no safe crate wraps as agsh needs them, and the framing of messages.
//!
//! All of agsh's unsafe code outside the kernel is here.
#![expect(unsafe_code, reason = "all unsafe code in user space is confined to this crate")]

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("agsh runs only on x86-64 and arm64");

pub mod activation;
pub mod attempts;
pub mod attributes;
pub mod bpf;
pub mod build_id;
#[forbid(unsafe_code)]
pub mod clock;
pub mod command;
#[forbid(unsafe_code)]
pub mod container;
mod fd;
pub mod lease;
#[cfg(fuzzing)]
pub mod libfuzzer;
pub mod mapping;
pub mod memory;
pub mod mount;
pub mod namespace;
pub mod notify;
#[forbid(unsafe_code)]
pub mod path;
#[forbid(unsafe_code)]
pub mod peer;
pub mod process;
#[forbid(unsafe_code)]
pub mod procfs;
pub mod ring;
pub mod seccomp;
pub mod socket;
pub mod spawn;
#[forbid(unsafe_code)]
pub mod stat;
pub mod subreaper;
#[forbid(unsafe_code)]
pub mod tcp_peer;
pub mod terminal;
#[forbid(unsafe_code)]
pub mod usage;
pub mod wipe;
#[forbid(unsafe_code)]
pub mod wire;
