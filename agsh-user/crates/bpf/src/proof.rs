//! Proves that each hook denies. That it attached proves nothing: a kernel can accept a program and never run it.
//!
//! The [probe](super::probe) makes one call for each hook. The call must fail, and must move the programs' own count
//! of denials.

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
use agsh_ipc::{host_checks, refusal};
use agsh_sys::wire;
use nix::errno::Errno;

use crate::hooks::{OPTIONAL_HOOKS, USER_NAMESPACE_HOOK};
use crate::kernel::Kernel;
use crate::probe::{self, FAMILIES};
use crate::tables;

pub struct Proof {
    /// One for each family of hooks.
    pub checks: Vec<Check>,
    /// If not, the seccomp filter has to refuse them.
    pub denies_user_namespaces: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Denied,
    /// The call failed, and not by agsh's doing.
    Failed(Errno),
    /// It went through, or went on although a program had denied it.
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

    /// The kernel lacks the only call that would need the hook.
    fn is_needless(self, hook: &str) -> bool {
        self == Self::Failed(Errno::ENOSYS) && OPTIONAL_HOOKS.contains(&hook)
    }

    fn is_acceptable(self, hook: &str, attachment: Attachment) -> bool {
        match self {
            Self::Denied => true,
            Self::Allowed => false,
            // A host can switch user namespaces off, and on again later.
            Self::Failed(_) if hook == USER_NAMESPACE_HOOK => true,
            // Another LSM is asked before `bpf`, and may refuse first. Nothing comes before a function's own programs.
            Self::Failed(_) => attachment == Attachment::Lsm,
        }
    }
}

pub fn prove(kernel: &Kernel) -> Result<Proof> {
    let id = RunId::random().context("cannot name the probe")?;
    let cgroup = kernel.create_cgroup(id)?;
    let probe = cgroup.directory().and_then(|directory| {
        // This very program, even if an upgrade has replaced the file.
        helper::start("/proc/self/exe", Binary::Daemon, &[probe::ARGUMENT.into()], Some(directory.as_fd()))
    });
    let proof = probe.and_then(|probe| {
        let proof = question(kernel, cgroup.id, &probe, &format!("agsh-probe-{id}"));
        probe.discard();
        proof
    });
    kernel.remove(&cgroup)?;
    proof
}

fn question(kernel: &Kernel, run: u64, probe: &Helper, name: &str) -> Result<Proof> {
    let address = SocketAddr::from_abstract_name(name).context("cannot name the probe's peers")?;
    let _listener = UnixListener::bind_addr(&address).context("cannot listen for the probe")?;
    let _receiver = UnixDatagram::bind_addr(&address).context("cannot listen for the probe")?;
    let prepared = wire::send(&probe.socket, &name).and_then(|()| wire::receive::<Result<u64, String>>(&probe.socket));
    let device = prepared.context("cannot start the probe")?.map_err(Error::new)?;
    kernel.confine_to(run, probe.pid, only_mapping(device)?.into())?;

    let denials = || kernel.state(run).map_or(0, |state| state.denials);
    let mut proof = Proof { checks: Vec::new(), denies_user_namespaces: false };
    for (family, hooks) in FAMILIES {
        let mut outcomes = Vec::new();
        // Where the kernel lacks a hook, its call must be missing too, or reach another hook.
        for &(hook, _) in hooks.iter().filter(|(hook, _)| *hook != USER_NAMESPACE_HOOK || kernel.has_namespace_hook) {
            let before = denials();
            let errno = wire::send(&probe.socket, &hook).and_then(|()| wire::receive(&probe.socket));
            outcomes.push((hook, Outcome::of(errno.context("cannot ask the probe")?, denials() > before)));
        }
        proof.denies_user_namespaces |= outcomes.contains(&(USER_NAMESPACE_HOOK, Outcome::Denied));
        proof.checks.push(evaluator(family, &outcomes, kernel.attachment));
    }
    Ok(proof)
}

/// A table that lets the files of one device be mapped as code, and grants nothing else.
fn only_mapping(device: u64) -> Result<tables::TableMap> {
    const MINOR_BITS: u32 = 20;
    let id = libc::major(device) << MINOR_BITS | libc::minor(device);
    tables::create(|table| {
        // In a table of zeros, every path ends in the first state.
        table.states[0].rights = Rights::MAP;
        table.devices[Device::slot(id, 0)].id = id;
        Ok(())
    })
}

fn evaluator(family: &str, outcomes: &[(&str, Outcome)], attachment: Attachment) -> Check {
    let outcomes: Vec<_> = outcomes.iter().filter(|(hook, outcome)| !outcome.is_needless(hook)).collect();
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
            refusal::advice_on_mismatch(&host_checks::release())
        }
        Attachment::Lsm => "run agsh outside any container, and under no policy of another LSM that confines it".into(),
        Attachment::SecurityFunctions => host_checks::how_to_activate_bpf(),
    };
    Check::failed(family, format!("these hooks did not deny agsh's probe: {}", faults.join(", ")), fix)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hooks;
    use crate::load::OBJECT;

    fn passes(attachment: Attachment, second: (&str, i32, bool)) -> bool {
        evaluator("hooks", &[("first", Outcome::Denied), (second.0, Outcome::of(second.1, second.2))], attachment).ok
    }

    #[test]
    fn a_hook_is_proved_only_by_a_refusal_that_the_programs_counted() {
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
        let check = evaluator("hooks", &[("task_kill", Outcome::Failed(Errno::EPERM))], Attachment::Lsm);
        assert!(!check.ok && check.detail.ends_with("task_kill (the call failed with EPERM before it)"));
        assert!(!evaluator("hooks", &[], Attachment::Lsm).ok);
    }

    #[test]
    fn every_hook_of_the_object_has_a_call_of_the_probe() {
        let object = aya_obj::Object::parse(OBJECT).unwrap();
        let mut probed: Vec<_> = FAMILIES.iter().flat_map(|(_, hooks)| *hooks).map(|(hook, _)| *hook).collect();
        probed.sort_unstable();
        assert_eq!(probed, hooks::names(&object));
    }
}
