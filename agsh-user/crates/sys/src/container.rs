//! What a process can tell about the container that it is in.
//!
//! Only the kernel's word counts. A file such as `/.dockerenv` is also found in machines that were made from an image.

use std::fs;
use std::os::unix::fs::MetadataExt as _;
use std::sync::LazyLock;

use agsh_base::text;

use crate::procfs::{mount_at, read};

/// The container of this process. There is one if the process has a PID namespace or a cgroup namespace of its own, or
/// another root file system than the first process. A distribution of WSL counts as a host.
pub static CONTAINER: LazyLock<Option<Container>> = LazyLock::new(|| {
    let mounts = read("/proc/self/mountinfo");
    let is_contained = !Namespace::Pid.is_the_hosts() || !Namespace::Cgroup.is_the_hosts() || has_other_root(&mounts);
    // Docker's containers on Windows have the same kernel, but not this mount.
    let is_wsl = || read("/proc/sys/kernel/osrelease").contains("microsoft") && mount_at(&mounts, "/init").is_some();
    (is_contained && !is_wsl())
        .then(|| Container::identify(&mounts, &read("/run/.containerenv"), &read("/proc/sys/kernel/hostname")))
});

fn has_other_root(own_mounts: &str) -> bool {
    let first = read("/proc/1/mountinfo");
    let (Some(first), Some(own)) = (mount_at(&first, "/"), mount_at(own_mounts, "/")) else { return false };
    first.device != own.device || first.root != own.root
}

#[derive(Debug, PartialEq, Eq)]
pub struct Container {
    /// The name that Podman gives, or else the host name. That is the pod's name in Kubernetes, and by default the
    /// start of the id in Docker.
    pub name: String,
    /// The id that Docker or Podman has for it. It is empty under other runtimes.
    pub id: String,
}

impl Container {
    /// Whether the root of this process's cgroup namespace is the container's own cgroup. It is not if the container
    /// shares that namespace with the host, or with an outer container such as a node of kind.
    pub fn has_own_cgroups() -> bool {
        /// Where a container's first process is: at the top, or where agsh, Docker or systemd has moved it.
        const OWN: [&str; 3] = ["0::/", "0::/init", "0::/init.scope"];
        let first = if has_other_root(&read("/proc/self/mountinfo")) { "self" } else { "1" };
        let cgroups = read(&format!("/proc/{first}/cgroup"));
        // Only root is sure to see that process, and the services check again.
        let is_hidden = cgroups.is_empty() && !nix::unistd::geteuid().is_root();
        !Namespace::Cgroup.is_the_hosts() && (is_hidden || cgroups.lines().any(|line| OWN.contains(&line)))
    }

    fn identify(mountinfo: &str, podman_file: &str, hostname: &str) -> Self {
        let given = podman_file.lines().find_map(|line| line.strip_prefix("name=")).map(|name| name.trim_matches('"'));
        // Both runtimes mount these files from a directory that is named by the id.
        let files = ["/run/.containerenv", "/etc/hostname"].into_iter().filter_map(|file| mount_at(mountinfo, file));
        let id = files
            .filter_map(|mount| mount.root.rsplit_once("containers/")?.1.split('/').next())
            .find(|id| id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()));
        Self { name: text::clip(given.unwrap_or(hostname.trim())), id: id.unwrap_or_default().into() }
    }
}

#[derive(Clone, Copy)]
pub enum Namespace {
    Cgroup,
    Pid,
    User,
}

impl Namespace {
    /// Whether this process is in the first namespace of this kind.
    pub fn is_the_hosts(self) -> bool {
        self.inner_id().is_none()
    }

    /// The inode number of this process's namespace, unless that is the first, whose number is fixed. A kernel that was
    /// built without the kind has only the first.
    pub fn inner_id(self) -> Option<u64> {
        let (name, first) = match self {
            Self::Cgroup => ("cgroup", 0xEFFF_FFFB),
            Self::Pid => ("pid", 0xEFFF_FFFC),
            Self::User => ("user", 0xEFFF_FFFD),
        };
        Some(fs::metadata(format!("/proc/self/ns/{name}")).ok()?.ino()).filter(|&id| id != first)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_runtime_has_its_name_and_id() {
        let id = "0123456789abcdef".repeat(4);
        let identify = |root: &str, point, podman_file| {
            let Container { name, id } =
                Container::identify(&format!("9 1 8:1 {root} {point} rw - ext4 /dev/a rw\n"), podman_file, "pod-7\n");
            (name, id)
        };
        let docker = format!("/var/lib/docker/containers/{id}/hostname");
        assert_eq!(identify(&docker, "/etc/hostname", ""), ("pod-7".into(), id.clone()));
        let podman = format!("/containers/storage/overlay-containers/{id}/userdata/.containerenv");
        let file = "engine=\"podman-4.3.1\"\nname=\"builder\"\n";
        assert_eq!(identify(&podman, "/run/.containerenv", file), ("builder".into(), id.clone()));
        // This is the id of the pod's sandbox.
        let kubernetes = format!("/var/lib/containerd/io.containerd.grpc.v1.cri/sandboxes/{id}/hostname");
        assert_eq!(identify(&kubernetes, "/etc/hostname", ""), ("pod-7".into(), String::new()));
        assert_eq!(identify("/home/containers/notes", "/etc/hostname", ""), ("pod-7".into(), String::new()));
    }
}
