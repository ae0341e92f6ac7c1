//! The definitions that the BPF programs and user space share: the layouts of tables and events, and the code that
//! looks up a decision in a table. Nothing here does I/O or allocates.
//!
//! This crate is internal to agsh, and its interface is not stable.
#![no_std]
#![expect(clippy::inline_always, reason = "the BPF verifier loses bounds across calls, and its stack is 512 bytes")]

pub mod event;
pub mod exec;
pub mod layers;
pub mod layout;
pub mod marks;
pub mod names;
pub mod net;
pub mod outside;
pub mod rights;
pub mod run;
pub mod table;

/// Part of the path under which maps are pinned. Raise it with any change to a pinned layout.
pub const LAYOUT_VERSION: u32 = 1;
