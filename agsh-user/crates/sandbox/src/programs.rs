//! Makes sure that the worker can see and mark each program that starts, if the manifest has rules for programs.

use agsh_base::error::{Error, Result};
use agsh_common::marks::Marks;
use agsh_ipc::run::Tier;
use agsh_ipc::setup::Setup;
use agsh_policy::Gate;
use agsh_sys::process;
use nix::unistd::Pid;

use crate::seccomp;

fn refusal(setup: &Setup, obstacle: &str) -> Error {
    let origin = setup.rules.programs.first().map_or("", |rule| &rule.origin);
    Error::new(format!("the rule for programs at {origin} cannot be held on this host: {obstacle}"))
}

/// Clears this process's marks, which can take privileges. Returns whether the run depends on the worker's seeing each
/// program. In the Landlock tier only `ask` and `refuse` do.
pub(crate) fn prepare(setup: &Setup) -> Result<bool> {
    let is_unmarked =
        setup.tier != Tier::Bpf || process::swap_lock_limit(Pid::this(), Some(Marks::default().limit())).is_ok();
    if !setup.rules.programs.iter().any(|rule| setup.tier == Tier::Bpf || rule.gate != Gate::Open) {
        return Ok(false);
    }
    if !is_unmarked {
        return Err(refusal(setup, "agsh's services have a limit on file locks; start them with LimitLOCKS=infinity"));
    }
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    if scope.trim().parse::<u8>().is_ok_and(|scope| scope > 1) {
        return Err(refusal(setup, "kernel.yama.ptrace_scope is above 1, so the worker cannot read a command"));
    }
    Ok(true)
}

pub(crate) fn finish(setup: &Setup, has_listener: bool) -> Result<()> {
    if !has_listener {
        return Err(refusal(setup, "a container manager has taken the one seccomp listener that a process can have"));
    }
    seccomp::keep_dumpable()
}
