//! Finds how deep the services are among the host's cgroups and PID namespaces.
//!
//! The hooks count both from the host's top. A container's namespaces hide what is above them from everything but BPF.

use agsh_base::error::{Context as _, Error, Result};
use agsh_common::layout::Placement;
use agsh_sys::container::Namespace;

use crate::btf::Btf;
use crate::cgroup::Cgroup;
use crate::query::Query;

/// The kernel's limit on nested PID namespaces, and far more cgroups than any runtime nests.
const MAX_LEVEL: u64 = 32;

/// `parent` is the cgroup that holds all runs, and `top` is its parent.
pub(crate) fn find(btf: &Btf<'_>, top: &Cgroup, parent: &Cgroup) -> Result<Placement> {
    let mut placement = Placement { parent_cgroup: parent.id, top_cgroup: top.id, top_level: 0, pid_level: 0 };
    if !Namespace::Cgroup.is_the_hosts() {
        placement.top_level = ask(Query::level_of_cgroup(top.id, MAX_LEVEL), "cgroup")?;
    }
    if !Namespace::Pid.is_the_hosts() {
        let offset = |member| btf.byte_offset(member).ok_or_else(|| Error::new(format!("the BTF lacks {member}")));
        let query = Query::current_task().read(offset("task_struct.thread_pid")?, 8).read(offset("pid.level")?, 4);
        placement.pid_level = ask(query, "PID namespace")?;
    }
    Ok(placement)
}

fn ask(query: Query, what: &str) -> Result<u64> {
    let failure = format!("cannot find the depth of the container's {what}");
    let level = query.load().and_then(|query| query.ask()).context(&failure)?.into();
    if level > MAX_LEVEL {
        return Err(Error::new(format!("{failure}: it is over {MAX_LEVEL}, or the services are outside it")));
    }
    Ok(level)
}
