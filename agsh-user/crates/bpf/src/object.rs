//! The compiled BPF programs.

/// The ELF object that `build.rs` makes from `agsh-ebpf`.
pub(crate) static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/agsh-ebpf"));
