//! Names the kernel objects of one installation. Each `AGSH_HOME` has its own parent cgroup, which holds the cgroups
//! of all its runs, and its own directory of pins.

use std::os::unix::ffi::OsStrExt as _;
use std::path::PathBuf;

use agsh_base::error::Result;
use agsh_base::hash::sha256;
use agsh_base::home::Home;
use agsh_sys::peer::{self, PARENT_CGROUP_PREFIX};

use crate::cgroup::Cgroup;

/// Returns the name of an installation's parent cgroup and of its directory in bpffs.
pub(crate) fn name(home: &Home) -> String {
    match &home.moved_to {
        None => PARENT_CGROUP_PREFIX.into(),
        Some(dir) => {
            let hash = sha256(&[dir.as_os_str().as_bytes()]);
            format!("{PARENT_CGROUP_PREFIX}-{}", hex::encode(&hash[..6]))
        }
    }
}

/// Returns the path of the parent cgroup, or `None` if cgroup v2 is not mounted.
pub(crate) fn parent_cgroup(home: &Home) -> Option<PathBuf> {
    Some(peer::cgroup_root()?.join(name(home)))
}

/// Freezes or thaws the parent cgroup, if it exists. A run whose own cgroup is frozen stays frozen.
pub fn freeze_all(home: &Home, frozen: bool) -> Result<()> {
    match parent_cgroup(home) {
        Some(path) if path.exists() => Cgroup::open(path)?.freeze(frozen),
        _ => Ok(()),
    }
}
