//! What the running kernel says of itself.

use std::fs::read_to_string;

use agsh_base::error::{Context as _, Result};
use agsh_sys::procfs;

pub(crate) const BTF: &str = "/sys/kernel/btf/vmlinux";
pub(crate) const LSM_LIST: &str = "/sys/kernel/security/lsm";

pub fn read_btf() -> Result<Vec<u8>> {
    std::fs::read(BTF).context(format_args!("cannot read {BTF}"))
}

/// Returns for each name whether a function, type or field of the kernel has it. This reads megabytes of BTF.
pub(crate) fn has_names<const N: usize>(names: [&str; N]) -> [bool; N] {
    let btf = read_btf().unwrap_or_default();
    names.map(|name| btf.split(|&byte| byte == 0).any(|found| found == name.as_bytes()))
}

/// Whether the kernel can deadlock if a process detaches a BPF program while its PID namespace ends. The detaching waits
/// for a grace period of RCU Tasks, that for the namespace's first process to exit, and that for all the others. Nothing
/// on the host can attach a program afterwards. The fix in 6.9 added this field.
pub(crate) fn can_deadlock_when_a_namespace_ends() -> bool {
    let [has_rcu_tasks, is_fixed] = has_names(["rcu_tasks_holdout", "rcu_tasks_exit_list"]);
    has_rcu_tasks && !is_fixed
}

/// Returns the kernel's release, for use in messages only. Support is decided by probing features, since distributions
/// backport fixes and features to old version numbers.
pub fn release() -> String {
    procfs::read("/proc/sys/kernel/osrelease").trim().into()
}

/// Returns the active LSMs as a comma-separated list, or `None` if securityfs cannot be read.
pub fn lsm_list() -> Option<String> {
    read_to_string(LSM_LIST).ok().map(|list| list.trim().into())
}

pub fn has_bpf(list: &str) -> bool {
    list.split(',').any(|name| name == "bpf")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_word_bpf_counts() {
        assert!(has_bpf("yama,bpf"));
        assert!(!has_bpf("yama,bpfx"));
    }
}
