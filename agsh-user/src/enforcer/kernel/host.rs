//! Checks that this host can enforce at all, and says how to mend what it lacks. Nothing here
//! changes the host or needs root.

use std::fs::read_to_string;
use std::path::Path;

use nix::sys::statfs::{BPF_FS_MAGIC, FsType, statfs};

use crate::enforcer::messages::Check;

pub const BTF: &str = "/sys/kernel/btf/vmlinux";
pub const BPFFS: &str = "/sys/fs/bpf";
const LSM_LIST: &str = "/sys/kernel/security/lsm";
/// Older 6.1 kernels skip an LSM program that is already running on the processor, and allow the call.
const OLDEST_KERNEL: [u32; 3] = [6, 1, 54];

impl Check {
    pub fn passed(name: &str, detail: impl Into<String>) -> Self {
        Self { name: name.into(), ok: true, detail: detail.into(), fix: None }
    }

    pub fn failed(name: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { name: name.into(), ok: false, detail: detail.into(), fix: Some(fix.into()) }
    }
}

pub fn checks() -> Vec<Check> {
    let read = |path| read_to_string(path).ok();
    let os_release = read("/etc/os-release").unwrap_or_default();
    let kernel = |path| read(path).unwrap_or_default();
    vec![
        release(&kernel("/proc/sys/kernel/osrelease"), &kernel("/proc/sys/kernel/version")),
        active_lsms(read(LSM_LIST).as_deref(), &os_release),
        if Path::new(BTF).exists() {
            Check::passed("btf", BTF)
        } else {
            Check::failed("btf", format!("{BTF} is missing"), "boot a kernel built with CONFIG_DEBUG_INFO_BTF=y")
        },
        match crate::os::peer::cgroup_root() {
            Some(root) => Check::passed("cgroup", format!("cgroup v2 is at {}", root.display())),
            None => Check::failed(
                "cgroup",
                "cgroup v2 is not mounted at /sys/fs/cgroup",
                boot_option("systemd.unified_cgroup_hierarchy=1", &os_release),
            ),
        },
        if is_mounted(BPFFS, BPF_FS_MAGIC) {
            Check::passed("bpffs", BPFFS)
        } else {
            Check::failed("bpffs", format!("bpffs is not mounted at {BPFFS}"), format!("sudo mount -t bpf bpf {BPFFS}"))
        },
        if kernel("/proc/sys/kernel/ftrace_enabled").trim() == "0" {
            Check::failed(
                "ftrace",
                "kernel.ftrace_enabled is 0, which stops BPF hooks",
                "sudo sysctl kernel.ftrace_enabled=1",
            )
        } else {
            Check::passed("ftrace", "not switched off")
        },
    ]
}

fn is_mounted(path: &str, kind: FsType) -> bool {
    statfs(path).is_ok_and(|found| found.filesystem_type() == kind)
}

fn version_number(text: &str) -> Option<[u32; 3]> {
    let mut parts = text.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some([parts.next()?.ok()?, parts.next()?.ok()?, parts.next().and_then(Result::ok).unwrap_or(0)])
}

fn release(release: &str, build: &str) -> Check {
    let release = release.trim();
    // Debian calls every 6.1 kernel 6.1.0, and has the true number in the build string.
    let upstream = build.split_once("Debian ").and_then(|(_, rest)| version_number(rest));
    if !cfg!(target_arch = "x86_64") {
        Check::failed("kernel", "the BPF programs rely on the memory ordering of x86-64", "use an x86-64 host")
    } else if version_number(release).max(upstream) >= Some(OLDEST_KERNEL) {
        Check::passed("kernel", release)
    } else {
        let detail = format!("Linux {release} is older than 6.1.54, and can skip a hook without an error");
        Check::failed("kernel", detail, "install a newer kernel, and reboot")
    }
}

fn active_lsms(list: Option<&str>, os_release: &str) -> Check {
    let Some(list) = list.map(str::trim) else {
        let detail = format!("{LSM_LIST} cannot be read, so nothing shows that bpf is an active LSM");
        return Check::failed("lsm", detail, "sudo mount -t securityfs securityfs /sys/kernel/security");
    };
    if list.split(',').any(|name| name == "bpf") {
        return Check::passed("lsm", list);
    }
    let detail = format!("bpf is not in the active LSM list ({list}), so its programs would load and never run");
    Check::failed("lsm", detail, boot_option(&format!("lsm={list},bpf"), os_release))
}

/// How to add a kernel option on the distribution that `os_release` describes.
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
    fn the_fix_keeps_the_present_lsms_and_suits_the_distribution() {
        let fix = |os_release| active_lsms(Some("lockdown,apparmor\n"), os_release).fix.unwrap();
        assert!(fix("ID=ubuntu\nID_LIKE=debian").contains("add lsm=lockdown,apparmor,bpf to GRUB_CMDLINE_LINUX"));
        assert!(fix("ID=\"rocky\"\nID_LIKE=\"rhel centos fedora\"").contains("grubby"));
        assert!(fix("ID=other").contains("the kernel's command line"));
    }

    #[test]
    fn only_the_whole_word_bpf_counts() {
        assert!(active_lsms(Some("yama,bpf\n"), "").ok);
        assert!(!active_lsms(Some("yama,bpfx"), "").ok);
        assert!(!active_lsms(None, "").ok);
    }

    #[test]
    fn kernels_that_can_skip_a_hook_are_refused() {
        assert!(release("6.1.0-59-amd64", "#1 SMP PREEMPT_DYNAMIC Debian 6.1.195-1").ok);
        assert!(!release("6.1.0-9-amd64", "#1 SMP PREEMPT_DYNAMIC Debian 6.1.27-1").ok);
        assert!(release("6.8.0-45-generic", "#45-Ubuntu SMP").ok);
        assert!(!release("5.15.0", "").ok);
        assert!(!release("", "").ok);
    }
}
