//! Names the kernel objects of one installation. Each `AGSH_HOME` has its own parent cgroup, which holds the cgroups
//! of all its runs, and its own directory of pins.

use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};

use agsh_base::error::{Error, Result};
use agsh_base::hash::sha256;
use agsh_base::home::Home;
use agsh_sys::container::Namespace;
use agsh_sys::peer::{self, PARENT_CGROUP_PREFIX};

use crate::cgroup::Cgroup;

/// In the name of a directory of pins, this comes before the id of the container's cgroup.
const IN_CONTAINER: &str = "-in-";

/// Returns the name of an installation's parent cgroup.
fn name(home: &Home) -> String {
    let mut place = home.moved_to.as_ref().map_or(Vec::new(), |dir| dir.as_os_str().as_bytes().into());
    // The distributions of WSL share the host's cgroups, and each has a PID namespace.
    if let Some(namespace) = Namespace::Pid.inner_id().filter(|_| Namespace::Cgroup.is_the_hosts()) {
        place.extend(namespace.to_ne_bytes());
    }
    if place.is_empty() {
        return PARENT_CGROUP_PREFIX.into();
    }
    format!("{PARENT_CGROUP_PREFIX}-{}", hex::encode(&sha256(&[&place])[..6]))
}

/// Returns the name of an installation's directory in bpffs. A container may share that with the host, and with other
/// containers.
pub(crate) fn name_of_pins(home: &Home) -> String {
    match top_cgroup() {
        Ok(top) if !Namespace::Cgroup.is_the_hosts() => format!("{}{IN_CONTAINER}{}", name(home), top.id),
        _ => name(home),
    }
}

pub(crate) fn is_of_a_container(pins: &Path) -> bool {
    let name = pins.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(PARENT_CGROUP_PREFIX) && name.contains(IN_CONTAINER)
}

/// Returns the root cgroup, which in a container is the container's own.
pub(crate) fn top_cgroup() -> Result<Cgroup> {
    Cgroup::open(peer::cgroup_root().ok_or_else(|| Error::new("cgroup v2 is not mounted"))?)
}

pub(crate) fn parent_cgroup(home: &Home) -> Result<PathBuf> {
    Ok(top_cgroup()?.path.join(name(home)))
}

/// Freezes or thaws the parent cgroup, if it exists. A run whose own cgroup is frozen stays frozen.
pub fn freeze_all(home: &Home, frozen: bool) -> Result<()> {
    match parent_cgroup(home) {
        Ok(path) if path.exists() => Cgroup::open(path)?.freeze(frozen),
        _ => Ok(()),
    }
}
