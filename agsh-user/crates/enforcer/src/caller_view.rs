//! Refuses a caller that sees different files than its run would, such as one in a container that has agsh's sockets
//! mounted into it.
//!
//! This compares mounts and not namespaces. systemd gives many services a namespace of their own that shows the same
//! files, and inspecting another user's namespace needs `CAP_SYS_PTRACE`, which the packaged unit lacks. Anyone can
//! read a process's `mountinfo`, and no process can make its own show a file system that it cannot reach.

use std::fs::File;
use std::io::{BufRead as _, BufReader, Read as _};
use std::path::{Path, PathBuf};

use agsh_base::error::{Context as _, Error, Result};
use agsh_base::text;
use agsh_policy::{Mounts, SealedManifest};
use agsh_sys::peer::Peer;

/// How many mounts are compared for a caller in another namespace. The time that takes is quadratic in their number.
const MAX_MOUNTS: usize = 4096;
const MAX_MOUNTINFO_BYTES: u64 = 4 << 20;
/// Differences under these paths are ignored. systemd replaces or hides them for a hardened service, and none holds a
/// user's files.
const SYSTEM_DIRECTORIES: [&str; 7] =
    ["/dev", "/proc", "/sys", "/run/credentials", "/run/systemd", "/usr/lib/modules", "/lib/modules"];
/// A service may have private copies of these. That matters only if its run would reach the host's.
const TEMPORARY_DIRECTORIES: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];
/// `ProtectSystem=full` makes these read-only. That is ignored, since only root can write there anyway.
const ROOT_OWNED_DIRECTORIES: [&str; 4] = ["/usr", "/boot", "/efi", "/etc"];

/// Checks that a run with the manifest `sealed` would get no files that `peer` lacks. It is not used for a process
/// inside a run, since a child's manifest is sealed outside its parent's namespace.
pub(crate) fn check(peer: &Peer, sealed: &SealedManifest) -> Result<()> {
    let caller = peer.process.pid.to_string();
    // A mount's id is unique on the host, and its mount point is relative to the process's root. So equal first lines
    // of `mountinfo` mean the same namespace and the same root.
    let result = if first_mount(&caller)? == first_mount("self")? { Ok(()) } else { compare(&caller, sealed) };
    // If the caller has exited, its pid may have been reused, and the mounts that were read may be another process's.
    peer.process.open().ok_or_else(|| Error::new("the caller has exited"))?;
    result
}

fn compare(caller: &str, sealed: &SealedManifest) -> Result<()> {
    let theirs = mounts_of(caller)?;
    let ours = mounts_of("self")?;
    let sandboxes = sealed.sandboxes();
    let reached = |point: &Path| sandboxes.iter().any(|sandbox| reaches(sandbox, point));
    let Some(point) = difference(&theirs, &ours, &reached) else { return Ok(()) };
    // The services may be the ones with a private namespace that shows less than the host. So a caller that sees what
    // init sees is accepted too.
    let root = Path::new("/");
    let matches_init = mounts_of("1").is_ok_and(|init| difference(&theirs, &init, &reached).is_none());
    if matches_init && theirs.locate(root) == ours.locate(root) {
        return Ok(());
    }
    Err(Error::new(format!(
        "the caller is in another mount namespace or root than agsh's services, and sees {} differently, so its run \
         would get files that it does not have. Start the run from the host, or start services in here with AGSH_HOME",
        text::from_os(point)
    )))
}

fn open_mountinfo(process: &str) -> Result<BufReader<std::io::Take<File>>> {
    let file = File::open(format!("/proc/{process}/mountinfo"))
        .context(format_args!("cannot read the mounts of {process}"))?;
    Ok(BufReader::new(file.take(MAX_MOUNTINFO_BYTES)))
}

fn first_mount(process: &str) -> Result<Vec<u8>> {
    let mut line = Vec::new();
    open_mountinfo(process)?
        .read_until(b'\n', &mut line)
        .context(format_args!("cannot read the mounts of {process}"))?;
    Ok(line)
}

fn mounts_of(process: &str) -> Result<Mounts> {
    let mut mountinfo = Vec::new();
    open_mountinfo(process)?
        .read_to_end(&mut mountinfo)
        .context(format_args!("cannot read the mounts of {process}"))?;
    parse(&mountinfo)
}

fn parse(mountinfo: &[u8]) -> Result<Mounts> {
    if mountinfo.len() as u64 >= MAX_MOUNTINFO_BYTES || mountinfo.lines().count() > MAX_MOUNTS {
        return Err(Error::new(format!(
            "the caller is in another mount namespace than agsh's services, and there are too many mounts to compare: \
             over {MAX_MOUNTS}, or {MAX_MOUNTINFO_BYTES} bytes of mountinfo"
        )));
    }
    Mounts::parse(mountinfo).context("cannot read the caller's mounts")
}

/// Whether the run would get any of the host's files at or beneath `point`.
fn reaches(sealed: &SealedManifest, point: &Path) -> bool {
    let is_on_host = |path: &Path| sealed.private_dir_of(path).is_none();
    let grants = sealed.path_rules().filter(|rule| rule.kind.grants() && !rule.is_carve_out && !rule.is_abstract());
    let mut roots = grants.map(|rule| rule.prefix).chain(sealed.kept.iter().cloned()).chain([sealed.workspace.clone()]);
    roots.any(|root| (root.starts_with(point) && is_on_host(&root)) || (point.starts_with(&root) && is_on_host(point)))
}

/// Finds a path at which `host` shows different files than `caller` does, or is writable where `caller` is read-only.
fn difference(caller: &Mounts, host: &Mounts, is_reached: &dyn Fn(&Path) -> bool) -> Option<PathBuf> {
    let differs = |point: &PathBuf| {
        let is_in = |directories: &[&str]| directories.iter().any(|directory| point.starts_with(directory));
        let is_same = caller.locate(point).is_some_and(|place| Some(place) == host.locate(point));
        let is_protected = caller.is_read_only(point) && !host.is_read_only(point) && !is_in(&ROOT_OWNED_DIRECTORIES);
        if is_same && !is_protected {
            return false;
        }
        if is_in(&TEMPORARY_DIRECTORIES) { is_reached(point) } else { !is_in(&SYSTEM_DIRECTORIES) }
    };
    std::iter::once("/".into()).chain(caller.points()).chain(host.points()).find(differs)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOT: &str = "1 0 8:1 / / rw - ext4 a rw\n";
    const HOME: &str = "2 1 8:2 / /home rw - ext4 b rw\n";

    fn differs_at(caller: &[&str], is_reached: bool) -> Option<String> {
        let [caller, host] = [caller, &[ROOT, HOME]].map(|lines| parse(lines.concat().as_bytes()).unwrap());
        difference(&caller, &host, &|_| is_reached).map(text::from_os)
    }

    #[test]
    fn a_hardened_service_sees_the_hosts_files() {
        let own = [
            "3 1 8:1 /tmp/private/tmp /tmp rw - ext4 a rw\n",
            "4 1 8:1 /usr /usr ro - ext4 a rw\n",
            "5 1 0:9 / /dev rw - tmpfs c rw\n",
        ];
        let service = [ROOT, HOME, &own.concat()];
        assert_eq!(differs_at(&service, false), None);
        assert_eq!(differs_at(&service, true).unwrap(), "/tmp");
    }

    #[test]
    fn a_container_a_chroot_and_a_sandbox_see_different_files() {
        let views: [(&[&str], &str); 6] = [
            (&["1 0 0:40 / / rw - overlay a rw\n", HOME], "/"),
            (&["1 0 8:1 /srv/root / rw - ext4 a rw\n", HOME], "/"),
            (&[], "/"),
            (&[ROOT], "/home"),
            (&[ROOT, "2 1 8:2 / /home ro - ext4 b rw\n"], "/home"),
            (&[ROOT, HOME, "3 2 0:9 / /home/a/.ssh rw - tmpfs c rw\n"], "/home/a/.ssh"),
        ];
        for (view, point) in views {
            assert_eq!(differs_at(view, false).unwrap(), point);
        }
    }

    #[test]
    fn the_number_of_mounts_is_limited() {
        assert!(parse(ROOT.repeat(MAX_MOUNTS).as_bytes()).is_ok());
        assert!(parse(ROOT.repeat(MAX_MOUNTS + 1).as_bytes()).is_err());
    }
}
