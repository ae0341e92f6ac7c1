//! What the running kernel says of itself.

use std::fs::read_to_string;

use agsh_base::error::{Context as _, Result};
use agsh_sys::container;

pub(crate) const BTF: &str = "/sys/kernel/btf/vmlinux";
pub(crate) const LSM_LIST: &str = "/sys/kernel/security/lsm";

pub fn read_btf() -> Result<Vec<u8>> {
    std::fs::read(BTF).context(format_args!("cannot read {BTF}"))
}

/// Returns the kernel's release, for use in messages only. Support is decided by probing features, since distributions
/// backport fixes and features to old version numbers.
pub fn release() -> String {
    container::read("/proc/sys/kernel/osrelease").trim().into()
}

/// Returns the active LSMs as a comma-separated list, or `None` if securityfs cannot be read.
pub fn lsm_list() -> Option<String> {
    read_to_string(LSM_LIST).ok().map(|list| list.trim().into())
}

pub fn has_bpf(list: &str) -> bool {
    list.split(',').any(|name| name == "bpf")
}
