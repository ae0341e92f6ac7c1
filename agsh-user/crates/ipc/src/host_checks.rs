//! Checks that this host has what the BPF programs need, and says how to fix what it lacks. Nothing here changes the
//! host or needs root.

use std::path::Path;

use agsh_base::home::Home;
use agsh_base::text;
use agsh_sys::container::{CONTAINER, Container};
use agsh_sys::{peer, procfs};
use nix::sys::statfs::{BPF_FS_MAGIC, FsType, statfs};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::geteuid;

use crate::check::Check;
use crate::kernel::{self, BTF, LSM_LIST, lsm_list, release};
use crate::privileges;

pub const BPFFS: &str = "/sys/fs/bpf";

const OS_RELEASE: &str = "/etc/os-release";
const LOCKDOWN: &str = "/sys/kernel/security/lockdown";

/// The checks that a caller makes before it turns to the services. It may have fewer privileges than they have, and
/// namespaces that only look like a container's. So those count only if it would have to start the services, or to
/// complete a report that fails anyway.
pub fn checks_of_caller(home: &Home) -> Vec<Check> {
    let of_kernel = checks(None, false);
    if CONTAINER.is_none() || (home.launch_socket().exists() && of_kernel.iter().all(|check| check.ok)) {
        return of_kernel;
    }
    checks_of_services()
}

pub fn checks_of_services() -> Vec<Check> {
    checks(CONTAINER.as_ref(), geteuid().is_root() || CONTAINER.is_some())
}

fn checks(container: Option<&Container>, with_privileges: bool) -> Vec<Check> {
    let mut checks = vec![Check::passed("kernel", release())];
    checks.extend(container.map(check_container));
    checks.extend(with_privileges.then(privileges::check));
    checks.extend([check_lsm_list(), check_lockdown(), check_btf()]);
    checks.extend([check_cgroup(container.is_some()), check_bpffs(container.is_some()), check_ftrace()]);
    checks
}

/// Runs must stay beneath the container's cgroup, so that has to be the top of the hierarchy that agsh sees.
fn check_container(container: &Container) -> Check {
    let name = text::printable(&container.name);
    if !Container::has_own_cgroups() {
        let detail =
            format!("{name} shares its host's cgroup namespace, so its runs would escape its limits and its end");
        let fix = "start it with --cgroupns=private. In Kubernetes, add SYS_ADMIN to it and do not make it privileged";
        return Check::failed("container", detail, fix);
    }
    let offsets = procfs::read("/proc/self/timens_offsets");
    let is_offset = |line: &str| line.split_whitespace().skip(1).any(|number| number != "0");
    if offsets.lines().any(|line| line.starts_with("boottime") && is_offset(line)) {
        let detail = format!("{name} has a shifted boot clock, by which grants would expire at the wrong time");
        return Check::failed("container", detail, "start it without a time offset");
    }
    Check::passed("container", format!("{name}: its limits and its end hold for its runs"))
}

/// Returns the fix for a missing mount.
fn mount_command(arguments: &str) -> String {
    match *CONTAINER {
        Some(_) => format!("as root in the container, run `mount {arguments}`"),
        None => format!("sudo mount {arguments}"),
    }
}

fn check_lsm_list() -> Check {
    match lsm_list() {
        Some(list) => Check::passed("lsm", list),
        None => Check::failed(
            "lsm",
            format!("{LSM_LIST} cannot be read, so nothing shows whether bpf is an active LSM"),
            mount_command("-t securityfs securityfs /sys/kernel/security"),
        ),
    }
}

fn check_lockdown() -> Check {
    if procfs::read(LOCKDOWN).contains("[confidentiality]") {
        let detail = "the kernel is locked down for confidentiality, so no BPF program may read its memory";
        Check::failed("lockdown", detail, "boot with lockdown=integrity in place of lockdown=confidentiality")
    } else {
        Check::passed("lockdown", "BPF programs may read the kernel's memory")
    }
}

fn check_btf() -> Check {
    if Path::new(BTF).exists() {
        Check::passed("btf", BTF)
    } else {
        Check::failed("btf", format!("{BTF} is missing"), "boot a kernel built with CONFIG_DEBUG_INFO_BTF=y")
    }
}

fn check_cgroup(is_contained: bool) -> Check {
    let shows_own_top = |root: &Path| {
        let mountinfo = procfs::read("/proc/self/mountinfo");
        procfs::mount_at(&mountinfo, &root.to_string_lossy()).is_some_and(|mount| mount.root == "/")
    };
    match peer::cgroup_root() {
        Some(root) if is_contained && !shows_own_top(&root) => {
            let detail = format!("{} shows another cgroup than the container's own", root.display());
            Check::failed("cgroup", detail, "do not mount the host's cgroups into the container")
        }
        Some(root) if is_contained && is_read_only(&root) => {
            let fix = mount_command(&format!("-o remount,bind,rw {}", root.display()));
            Check::failed("cgroup", format!("{} is read-only", root.display()), fix)
        }
        Some(root) => Check::passed("cgroup", format!("cgroup v2 is at {}", root.display())),
        None => Check::failed(
            "cgroup",
            "cgroup v2 is not mounted at /sys/fs/cgroup",
            boot_option("systemd.unified_cgroup_hierarchy=1", &procfs::read(OS_RELEASE)),
        ),
    }
}

fn check_bpffs(is_contained: bool) -> Check {
    // The container's last process would unmount a bpffs of its own, and so detach the programs.
    if is_contained && !is_bpffs_the_hosts() && kernel::can_deadlock_when_a_namespace_ends() {
        let detail = format!("{BPFFS} is not the host's, and before 6.9 Linux can deadlock when such a container ends");
        return Check::failed("bpffs", detail, format!("start the container with --volume={BPFFS}:{BPFFS}:rslave"));
    }
    let fix = mount_command(&format!("-t bpf bpf {BPFFS}"));
    if !is_mounted(BPFFS, BPF_FS_MAGIC) {
        Check::failed("bpffs", format!("bpffs is not mounted at {BPFFS}"), fix)
    } else if is_contained && is_read_only(BPFFS.as_ref()) {
        Check::failed("bpffs", format!("{BPFFS} is read-only"), fix)
    } else {
        Check::passed("bpffs", BPFFS)
    }
}

/// Only a mount that receives propagation shows that its file system is also mounted elsewhere.
fn is_bpffs_the_hosts() -> bool {
    let mountinfo = procfs::read("/proc/self/mountinfo");
    procfs::mount_at(&mountinfo, BPFFS).is_some_and(|mount| mount.is_slave)
}

/// The programs attach through ftrace, and stop running without any error when it is switched off.
fn check_ftrace() -> Check {
    if procfs::read("/proc/sys/kernel/ftrace_enabled").trim() == "0" {
        let detail = "kernel.ftrace_enabled is 0, which stops BPF hooks";
        Check::failed("ftrace", detail, "sudo sysctl kernel.ftrace_enabled=1")
    } else {
        Check::passed("ftrace", "not switched off")
    }
}

fn is_read_only(path: &Path) -> bool {
    statvfs(path).is_ok_and(|found| found.flags().contains(FsFlags::ST_RDONLY))
}

fn is_mounted(path: &str, kind: FsType) -> bool {
    statfs(path).is_ok_and(|found| found.filesystem_type() == kind)
}

/// Returns instructions for adding `bpf` to the active LSMs.
pub fn how_to_activate_bpf() -> String {
    boot_option(&format!("lsm={},bpf", lsm_list().unwrap_or_default()), &procfs::read(OS_RELEASE))
}

/// Returns instructions for adding a kernel option on the distribution that `os_release` describes.
fn boot_option(option: &str, os_release: &str) -> String {
    let ids = os_release.lines().filter_map(|line| line.strip_prefix("ID=").or_else(|| line.strip_prefix("ID_LIKE=")));
    let mut ids = ids.flat_map(|value| value.trim_matches(['"', '\'']).split(' '));
    let grub =
        |command| format!("add {option} to GRUB_CMDLINE_LINUX in /etc/default/grub, run `sudo {command}`, and reboot");
    let steps = ids.find_map(|id| match id {
        "debian" | "ubuntu" => Some(grub("update-grub")),
        "arch" => Some(grub("grub-mkconfig -o /boot/grub/grub.cfg")),
        "suse" => Some(grub("grub2-mkconfig -o /boot/grub2/grub.cfg")),
        "fedora" | "rhel" => Some(format!("run `sudo grubby --update-kernel=ALL --args={option}`, and reboot")),
        _ => None,
    });
    steps.unwrap_or_else(|| format!("add {option} to the kernel's command line, and reboot"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_way_to_add_a_boot_option_suits_the_distribution() {
        let fix = |os_release| boot_option("lsm=apparmor,bpf", os_release);
        assert!(fix("ID=ubuntu\nID_LIKE=debian").contains("add lsm=apparmor,bpf to GRUB_CMDLINE_LINUX"));
        assert!(fix("ID=\"rocky\"\nID_LIKE=\"rhel centos fedora\"").contains("grubby"));
        assert!(fix("ID=other").contains("the kernel's command line"));
    }
}
