//! Refuses a caller that sees other files than its run would, such as one in a container with agsh's sockets mounted in.
//!
//! The namespaces themselves are not compared. systemd gives many services one of their own that shows the same files,
//! and looking at another user's namespace takes `CAP_SYS_PTRACE`, which the packaged unit lacks. Anyone can read a
//! process's `mountinfo`, and nobody can make it show a file system that they cannot reach.

use std::fs::File;
use std::io::{BufRead as _, BufReader, Read as _};
use std::path::{Path, PathBuf};

use agsh_base::error::{Context as _, Error, Result};
use agsh_base::text;
use agsh_policy::{Mounts, SealedManifest};
use agsh_sys::peer::Peer;

/// For a caller in another namespace. The comparison takes time that is quadratic in the number of mounts.
const MAX_MOUNTS: usize = 4096;
const MAX_MOUNTINFO_BYTES: u64 = 4 << 20;
/// systemd replaces or hides these for a hardened service, and none holds a user's files.
const SYSTEM: [&str; 7] =
    ["/dev", "/proc", "/sys", "/run/credentials", "/run/systemd", "/usr/lib/modules", "/lib/modules"];
/// A service's own copies of these matter only if its run would reach the host's.
const TEMPORARY: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];
/// What `ProtectSystem=full` makes read-only. Only root writes there anyway.
const ROOT_OWNED: [&str; 4] = ["/usr", "/boot", "/efi", "/etc"];

/// Not for a run's own processes, whose children are sealed outside their namespace.
pub(crate) fn check(peer: &Peer, sealed: &SealedManifest) -> Result<()> {
    let caller = peer.process.pid.to_string();
    // A mount's id is unique on the host, and its place is given from the process's root.
    let verdict = if first_mount(&caller)? == first_mount("self")? { Ok(()) } else { compare(&caller, sealed) };
    // Otherwise what was read may be of a later process with that id.
    peer.process.open().ok_or_else(|| Error::new("the caller has exited"))?;
    verdict
}

fn compare(caller: &str, sealed: &SealedManifest) -> Result<()> {
    let (theirs, ours) = (mounts_of(caller)?, mounts_of("self")?);
    let reached = |point: &Path| reaches(sealed, point) || sealed.for_engine().is_some_and(|it| reaches(&it, point));
    let Some(point) = difference(&theirs, &ours, &reached) else { return Ok(()) };
    // It may be the services that have the private namespace, and see less than the host.
    let root = Path::new("/");
    let is_hosts = mounts_of("1").is_ok_and(|hosts| difference(&theirs, &hosts, &reached).is_none());
    if is_hosts && theirs.locate(root) == ours.locate(root) {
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
    let is_hosts = |path: &Path| sealed.private_dir_of(path).is_none();
    let grants = sealed.path_rules().filter(|rule| rule.kind.grants() && !rule.is_carve_out && !rule.is_abstract());
    let mut tops = grants.map(|rule| rule.prefix).chain(sealed.kept.iter().cloned()).chain([sealed.workspace.clone()]);
    tops.any(|top| top.starts_with(point) && is_hosts(&top) || point.starts_with(&top) && is_hosts(point))
}

/// A path at which `host` shows other files than `caller` does, or lets more be written.
fn difference(caller: &Mounts, host: &Mounts, is_reached: &dyn Fn(&Path) -> bool) -> Option<PathBuf> {
    let differs = |point: &PathBuf| {
        let is_in = |directories: &[&str]| directories.iter().any(|directory| point.starts_with(directory));
        let is_same = caller.locate(point).is_some_and(|place| Some(place) == host.locate(point));
        let is_protected = caller.is_read_only(point) && !host.is_read_only(point) && !is_in(&ROOT_OWNED);
        if is_same && !is_protected {
            return false;
        }
        if is_in(&TEMPORARY) { is_reached(point) } else { !is_in(&SYSTEM) }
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
    fn a_container_a_chroot_and_a_sandbox_do_not() {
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
