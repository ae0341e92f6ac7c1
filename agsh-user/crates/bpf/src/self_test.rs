//! Tests that each hook denies. A successful attach proves nothing, since a kernel can accept a program and never run
//! it.
//!
//! The [probe](crate::probe) makes one call for each hook. The call must fail, and the programs' own count of denials
//! must go up.

use std::os::fd::AsFd as _;
use std::os::linux::net::SocketAddrExt as _;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

use agsh_base::binary::Binary;
use agsh_base::error::{Context as _, Error, Result};
use agsh_common::rights::Rights;
use agsh_common::table::Device;
use agsh_ipc::check::Check;
use agsh_ipc::helper::{self, Helper};
use agsh_ipc::run::{Attachment, RunId};
use agsh_ipc::{host_checks, kernel, refusal};
use agsh_sys::wire;
use nix::errno::Errno;

use crate::hooks::{OPTIONAL_HOOKS, USER_NAMESPACE_HOOK};
use crate::kernel::Kernel;
use crate::probe::{self, FAMILIES};
use crate::tables;

pub struct Report {
    /// One check for each family of hooks.
    pub checks: Vec<Check>,
    /// Whether the hook for new user namespaces denied. If it did not, seccomp must refuse them.
    pub denies_user_namespaces: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    /// The call failed with one of agsh's errnos, and a program counted a denial.
    Denied,
    /// The call failed, but no program denied it.
    Failed(Errno),
    /// The call succeeded, or carried on although a program had denied it.
    Allowed,
}

impl Outcome {
    fn of(errno: i32, was_counted: bool) -> Self {
        match Errno::from_raw(errno) {
            Errno::EACCES | Errno::EPERM | Errno::EAFNOSUPPORT if was_counted => Self::Denied,
            _ if errno == 0 || was_counted => Self::Allowed,
            other => Self::Failed(other),
        }
    }

    /// Whether this outcome shows that the kernel lacks the only system call that would need `hook`.
    fn is_not_applicable(self, hook: &str) -> bool {
        self == Self::Failed(Errno::ENOSYS) && OPTIONAL_HOOKS.contains(&hook)
    }

    fn is_acceptable(self, hook: &str, attachment: Attachment) -> bool {
        match self {
            Self::Denied => true,
            Self::Allowed => false,
            // A host can switch user namespaces off, and on again later.
            Self::Failed(_) if hook == USER_NAMESPACE_HOOK => true,
            // Another LSM is asked before `bpf`, and may deny first. A program on a `security_*` function runs before
            // every LSM, so it has no such excuse.
            Self::Failed(_) => attachment == Attachment::Lsm,
        }
    }
}

/// Starts the probe in a cgroup of its own, tests every hook, and removes the cgroup again.
pub fn run(kernel: &Kernel) -> Result<Report> {
    let id = RunId::random().context("cannot name the probe")?;
    let cgroup = kernel.create_cgroup(id)?;
    let probe = cgroup.directory().and_then(|directory| {
        // `/proc/self/exe` is this same binary, even if an upgrade has replaced the file.
        helper::start("/proc/self/exe", Binary::Daemon, &[probe::ARGUMENT.into()], Some(directory.as_fd()))
    });
    let report = probe.and_then(|probe| {
        let report = test_hooks(kernel, cgroup.id, &probe, &format!("agsh-probe-{id}"));
        probe.discard();
        report
    });
    kernel.remove(&cgroup)?;
    report
}

fn test_hooks(kernel: &Kernel, cgroup_id: u64, probe: &Helper, name: &str) -> Result<Report> {
    let address = SocketAddr::from_abstract_name(name).context("cannot name the probe's peers")?;
    let _listener = UnixListener::bind_addr(&address).context("cannot listen for the probe")?;
    let _receiver = UnixDatagram::bind_addr(&address).context("cannot listen for the probe")?;
    let prepared = wire::send(&probe.socket, &name).and_then(|()| wire::receive::<Result<u64, String>>(&probe.socket));
    let device = prepared.context("cannot start the probe")?.map_err(Error::new)?;
    kernel.confine_with_table(cgroup_id, map_only_table(device)?.into())?;

    let denials = || kernel.state(cgroup_id).map_or(0, |state| state.denials);
    let mut report = Report { checks: Vec::new(), denies_user_namespaces: false };
    for (family, hooks) in FAMILIES {
        let mut outcomes = Vec::new();
        // The other optional hooks are tested even where the kernel lacks them. Their call must then be missing too, or
        // be denied by another hook.
        for &(hook, _) in hooks {
            if hook == USER_NAMESPACE_HOOK && !kernel.has_namespace_hook {
                continue;
            }
            let before = denials();
            let errno = wire::send(&probe.socket, &hook)
                .and_then(|()| wire::receive(&probe.socket))
                .context("cannot ask the probe")?;
            outcomes.push((hook, Outcome::of(errno, denials() > before)));
        }
        report.denies_user_namespaces |= outcomes.contains(&(USER_NAMESPACE_HOOK, Outcome::Denied));
        report.checks.push(check_family(family, &outcomes, kernel.attachment));
    }
    Ok(report)
}

/// A table that lets the files of one device be mapped as code, and grants nothing else.
fn map_only_table(device: u64) -> Result<tables::TableMap> {
    const MINOR_BITS: u32 = 20;
    let id = libc::major(device) << MINOR_BITS | libc::minor(device);
    tables::create(|table| {
        // In a table of zeros, every path ends in the first state.
        table.states[0].rights = Rights::MAP;
        table.devices[Device::slot(id, 0)].id = id;
        Ok(())
    })
}

/// Turns the outcomes of one family into a check. It passes if at least one hook denied and every outcome is
/// acceptable.
fn check_family(family: &str, outcomes: &[(&str, Outcome)], attachment: Attachment) -> Check {
    let outcomes: Vec<_> = outcomes.iter().filter(|(hook, outcome)| !outcome.is_not_applicable(hook)).collect();
    let denied = outcomes.iter().filter(|(_, outcome)| *outcome == Outcome::Denied).count();
    let mut faults = Vec::new();
    for &&(hook, outcome) in &outcomes {
        match outcome {
            _ if denied > 0 && outcome.is_acceptable(hook, attachment) => {}
            Outcome::Failed(errno) => faults.push(format!("{hook} (the call failed with {errno:?} before it)")),
            _ => faults.push(hook.into()),
        }
    }
    if denied > 0 && faults.is_empty() {
        return Check::passed(family, format!("{denied} of {} denied the probe", outcomes.len()));
    }
    let fix = match attachment {
        Attachment::Lsm if outcomes.iter().any(|(_, outcome)| *outcome == Outcome::Allowed) => {
            refusal::advice_on_mismatch(&kernel::release())
        }
        Attachment::Lsm => "run agsh under no seccomp filter or policy of another LSM that refuses these calls".into(),
        Attachment::SecurityFunctions => host_checks::how_to_activate_bpf(),
    };
    Check::failed(family, format!("these hooks did not deny agsh's probe: {}", faults.join(", ")), fix)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hooks;
    use crate::object::OBJECT;

    fn passes(attachment: Attachment, second: (&str, i32, bool)) -> bool {
        check_family("hooks", &[("first", Outcome::Denied), (second.0, Outcome::of(second.1, second.2))], attachment).ok
    }

    #[test]
    fn a_hook_passes_only_with_a_denial_that_the_programs_counted() {
        for attachment in [Attachment::Lsm, Attachment::SecurityFunctions] {
            assert!(passes(attachment, ("file_open", libc::EACCES, true)));
            assert!(!passes(attachment, ("file_open", 0, false)));
            assert!(!passes(attachment, ("file_open", 0, true)));
            assert!(!passes(attachment, ("file_ioctl", libc::ENOTTY, true)));
            assert!(!passes(attachment, (USER_NAMESPACE_HOOK, 0, false)));
        }
    }

    #[test]
    fn on_functions_every_hook_that_can_be_reached_must_deny() {
        let functions = Attachment::SecurityFunctions;
        assert!(!passes(functions, ("ptrace_traceme", libc::EPERM, false)));
        assert!(!passes(functions, ("path_notify", libc::ENOSYS, false)));
        assert!(passes(functions, ("file_ioctl_compat", libc::ENOSYS, false)));
        assert!(passes(functions, (USER_NAMESPACE_HOOK, libc::ENOSPC, false)));
    }

    #[test]
    fn another_lsm_may_refuse_first_but_not_for_a_whole_family() {
        assert!(passes(Attachment::Lsm, ("ptrace_traceme", libc::EPERM, false)));
        let check = check_family("hooks", &[("task_kill", Outcome::Failed(Errno::EPERM))], Attachment::Lsm);
        assert!(!check.ok && check.detail.ends_with("task_kill (the call failed with EPERM before it)"));
        assert!(!check_family("hooks", &[], Attachment::Lsm).ok);
    }

    #[test]
    fn every_hook_of_the_object_has_a_call_of_the_probe() {
        let object = aya_obj::Object::parse(OBJECT).unwrap();
        let mut probed: Vec<_> = FAMILIES.iter().flat_map(|(_, hooks)| *hooks).map(|(hook, _)| *hook).collect();
        probed.sort_unstable();
        assert_eq!(probed, hooks::names(&object));
    }
}
