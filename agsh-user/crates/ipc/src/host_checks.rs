//! Checks that this host has what the BPF programs need, and says how to fix what it lacks. Nothing here changes the
//! host or needs root.

use std::fs::read_to_string;
use std::path::Path;

use agsh_base::error::{Context as _, Result};
use agsh_sys::peer;
use nix::sys::statfs::{BPF_FS_MAGIC, FsType, statfs};

use crate::check::Check;

const BTF: &str = "/sys/kernel/btf/vmlinux";
pub const BPFFS: &str = "/sys/fs/bpf";
const LSM_LIST: &str = "/sys/kernel/security/lsm";
const OS_RELEASE: &str = "/etc/os-release";
const LOCKDOWN: &str = "/sys/kernel/security/lockdown";

pub fn checks() -> Vec<Check> {
    vec![
        check_architecture(),
        check_lsm_list(),
        check_lockdown(),
        check_btf(),
        check_cgroup(),
        check_bpffs(),
        check_ftrace(),
    ]
}

fn check_architecture() -> Check {
    if cfg!(target_arch = "x86_64") {
        Check::passed("kernel", release())
    } else {
        Check::failed("kernel", "the BPF programs rely on the memory ordering of x86-64", "use an x86-64 host")
    }
}

fn check_lsm_list() -> Check {
    match lsm_list() {
        Some(list) => Check::passed("lsm", list),
        None => Check::failed(
            "lsm",
            format!("{LSM_LIST} cannot be read, so nothing shows whether bpf is an active LSM"),
            "sudo mount -t securityfs securityfs /sys/kernel/security",
        ),
    }
}

fn check_lockdown() -> Check {
    if read_or_empty(LOCKDOWN).contains("[confidentiality]") {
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

fn check_cgroup() -> Check {
    match peer::cgroup_root() {
        Some(root) => Check::passed("cgroup", format!("cgroup v2 is at {}", root.display())),
        None => Check::failed(
            "cgroup",
            "cgroup v2 is not mounted at /sys/fs/cgroup",
            boot_option("systemd.unified_cgroup_hierarchy=1", &read_or_empty(OS_RELEASE)),
        ),
    }
}

fn check_bpffs() -> Check {
    if is_mounted(BPFFS, BPF_FS_MAGIC) {
        Check::passed("bpffs", BPFFS)
    } else {
        Check::failed("bpffs", format!("bpffs is not mounted at {BPFFS}"), format!("sudo mount -t bpf bpf {BPFFS}"))
    }
}

/// The programs attach through ftrace, and stop running without any error when it is switched off.
fn check_ftrace() -> Check {
    if read_or_empty("/proc/sys/kernel/ftrace_enabled").trim() == "0" {
        let detail = "kernel.ftrace_enabled is 0, which stops BPF hooks";
        Check::failed("ftrace", detail, "sudo sysctl kernel.ftrace_enabled=1")
    } else {
        Check::passed("ftrace", "not switched off")
    }
}

fn read_or_empty(path: &str) -> String {
    read_to_string(path).unwrap_or_default()
}

fn is_mounted(path: &str, kind: FsType) -> bool {
    statfs(path).is_ok_and(|found| found.filesystem_type() == kind)
}

pub fn read_btf() -> Result<Vec<u8>> {
    std::fs::read(BTF).context(format_args!("cannot read {BTF}"))
}

/// Returns the kernel's release, for use in messages only. Support is decided by probing features, since distributions
/// backport fixes and features to old version numbers.
pub fn release() -> String {
    read_or_empty("/proc/sys/kernel/osrelease").trim().into()
}

/// Returns the active LSMs as a comma-separated list, or `None` if securityfs cannot be read.
pub fn lsm_list() -> Option<String> {
    read_to_string(LSM_LIST).ok().map(|list| list.trim().into())
}

pub fn has_bpf(list: &str) -> bool {
    list.split(',').any(|name| name == "bpf")
}

/// Returns instructions for adding `bpf` to the active LSMs.
pub fn how_to_activate_bpf() -> String {
    boot_option(&format!("lsm={},bpf", lsm_list().unwrap_or_default()), &read_or_empty(OS_RELEASE))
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

    #[test]
    fn only_the_whole_word_bpf_counts() {
        assert!(has_bpf("yama,bpf"));
        assert!(!has_bpf("yama,bpfx"));
    }
}
