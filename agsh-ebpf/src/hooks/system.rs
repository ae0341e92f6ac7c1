//! Hooks for operations that are denied to every run. The seccomp filter blocks the less common system calls with the
//! same effects, without reporting an event.

use agsh_common::event::Action;
use aya_ebpf::macros::lsm;
use aya_ebpf::programs::LsmContext;

use crate::report::Report;
use crate::sandbox::{Verdict, confined};

#[inline(always)]
fn forbid(action: Action) -> i32 {
    confined(|sandbox| Report::new(sandbox, action, 0).decide(Verdict::EPERM))
}

#[lsm(hook = "sb_mount")]
pub fn sb_mount(_: LsmContext) -> i32 {
    forbid(Action::Mount)
}

/// A user namespace would give the run capabilities, and with them mounts of its own.
#[lsm(hook = "userns_create")]
pub fn userns_create(_: LsmContext) -> i32 {
    forbid(Action::UserNamespace)
}

#[lsm(hook = "bpf")]
pub fn bpf(_: LsmContext) -> i32 {
    forbid(Action::Bpf)
}
