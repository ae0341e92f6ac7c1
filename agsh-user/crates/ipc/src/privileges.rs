//! Checks that root's services have the capabilities that they need, and that no filter takes their use away.

use agsh_base::error::{Error, Result};
use agsh_sys::container::{CONTAINER, Namespace};
use agsh_sys::{attempts, procfs};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::geteuid;

use crate::check::Check;
use crate::kernel;

/// A capability's number, its name, and what the services do with it.
type Capability = (u32, &'static str, &'static str);

/// What root's services need in either tier. Docker and Podman give a container all of these.
const BASIC: [Capability; 7] = [
    (0, "CHOWN", "to give the broker its directories"),
    (1, "DAC_OVERRIDE", "to enter them"),
    (3, "FOWNER", "to set their modes"),
    (5, "KILL", "to end runs"),
    (6, "SETGID", "to take a run's groups"),
    (7, "SETUID", "to become a run's user"),
    (8, "SETPCAP", "to take all capabilities from a run"),
];
/// The kernel also takes this in place of `CAP_BPF` and `CAP_PERFMON`.
const SYS_ADMIN: Capability = (21, "SYS_ADMIN", "to load BPF programs, and to make a run's namespaces and mounts");

const NET_ADMIN: Capability = (12, "NET_ADMIN", "to check a run's packets, on a kernel before 6.9");
const SYSLOG: Capability = (34, "SYSLOG", "to find the preemption model, since bpf is not an active LSM");

/// Whether this kernel asks for a capability that only some do.
fn is_needed_here(capability: Capability) -> bool {
    match capability {
        // With this function, the kernel began to take `CAP_SYS_ADMIN` in its place.
        NET_ADMIN => kernel::has_names(["bpf_token_capable"]) == [false],
        SYSLOG => {
            let is_dynamic = procfs::read("/proc/sys/kernel/version").contains("PREEMPT_DYNAMIC");
            CONTAINER.is_some() && is_dynamic && kernel::lsm_list().is_some_and(|list| !kernel::has_bpf(&list))
        }
        _ => true,
    }
}

/// Returns those of `needed` that this process lacks, if it is root. For another user it returns those that root would
/// lack here.
fn missing(needed: impl IntoIterator<Item = Capability>) -> Vec<Capability> {
    let key = if geteuid().is_root() { "CapEff:" } else { "CapBnd:" };
    let status = procfs::read("/proc/self/status");
    let held = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix(key)?.trim(), 16).ok());
    needed.into_iter().filter(|(number, ..)| held.unwrap_or(0) >> number & 1 == 0).collect()
}

fn describe(missing: &[Capability]) -> (String, String) {
    let uses: Vec<_> = missing.iter().map(|(_, name, purpose)| format!("CAP_{name}, {purpose}")).collect();
    let names: Vec<_> = missing.iter().map(|(_, name, _)| *name).collect();
    let fix = match *CONTAINER {
        Some(_) => format!("start the container with --cap-add={}", names.join(" --cap-add=")),
        None => format!("start the services with CAP_{}", names.join(" and CAP_")),
    };
    (format!("root lacks {}", uses.join("; and ")), fix)
}

/// Fails if this process is root, and could not start, end or take root from a run of any tier.
pub fn require_basic() -> Result<()> {
    let missing = missing(BASIC);
    if !geteuid().is_root() || missing.is_empty() {
        return Ok(());
    }
    let (detail, fix) = describe(&missing);
    Err(Error::new(format!(
        "{detail}\n  fix: {fix}; or as another user, set AGSH_HOME and pass `--enforcement landlock`"
    )))
}

/// Checks the privileges that the bpf tier needs.
pub(crate) fn check() -> Check {
    const NAME: &str = "privileges";
    if !Namespace::User.is_the_hosts() {
        let detail =
            "this is a user namespace, as in a rootless container, and no capability there can load BPF programs";
        return Check::failed(NAME, detail, "have root start the container, without a user namespace");
    }
    let mut missing = missing(BASIC.into_iter().chain([SYS_ADMIN, NET_ADMIN, SYSLOG]));
    missing.retain(|&capability| is_needed_here(capability));
    if !missing.is_empty() {
        let (detail, fix) = describe(&missing);
        return Check::failed(NAME, detail, fix);
    }
    if geteuid().is_root() {
        if let Err(errno @ (Errno::EPERM | Errno::EACCES | Errno::ENOSYS)) = attempts::create_invalid_map() {
            let detail = format!("a seccomp filter or an LSM refuses bpf(2): {}", errno.desc());
            return Check::failed(NAME, detail, "allow that call, as --security-opt seccomp=unconfined does");
        }
        if let Err(errno) = try_mounting() {
            let detail = format!("an LSM or a seccomp filter refuses a run's mounts: {}", errno.desc());
            let fix = "allow unshare(2) and mount(2). Under AppArmor that takes --security-opt apparmor=unconfined, and \
                       under SELinux --security-opt label=disable";
            return Check::failed(NAME, detail, fix);
        }
    }
    Check::passed(NAME, "root has the capabilities that the services need")
}

/// Makes a run's first mount, in a namespace that ends with the thread that makes it.
fn try_mounting() -> nix::Result<()> {
    const NONE: Option<&str> = None;
    let attempt = || {
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)
    };
    std::thread::Builder::new().spawn(attempt).ok().and_then(|thread| thread.join().ok()).unwrap_or(Err(Errno::EAGAIN))
}
