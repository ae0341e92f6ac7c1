//! Mounts a stand-in, a copy that holds no secret, over each secret file.

use std::fs::{self, File};
use std::os::fd::AsRawFd as _;
use std::os::unix::fs::{MetadataExt as _, PermissionsExt as _, chown};
use std::path::{Path, PathBuf};

use agsh_base::error::{Context as _, Result};
use agsh_policy::{STAND_IN_SOURCE, StandIn};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::unistd::{getegid, geteuid};

use crate::handles::Covered;

/// The stand-ins need a file system of their own. It is mounted here until each has been bind-mounted in place.
const SCRATCH: &str = "/dev/pts";
const NONE: Option<&str> = None;

/// A secret file that has been opened with the rights of the run's user.
pub(crate) struct Target<'a> {
    stand_in: &'a StandIn,
    file: File,
    /// The file opened for writing, if it is a git configuration file. The worker writes git's changes to the real file
    /// through it.
    writable: Option<File>,
    owner: (u32, u32),
}

/// Opens the secret files. It must be called as the run's user, in the run's mount namespace. A file that has been
/// removed since sealing, or that the user cannot reach, is left out.
pub(crate) fn open(stand_ins: &[StandIn]) -> Result<Vec<Target<'_>>> {
    let mut targets = Vec::new();
    for stand_in in stand_ins {
        // A sealed path contains no symlink, so any that is found was put there after sealing, and is refused.
        let open = |flags: OFlag| {
            let how = OpenHow::new().flags(flags | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
            openat2(AT_FDCWD, &stand_in.path, how).map(File::from)
        };
        let file = match open(OFlag::O_PATH) {
            Err(Errno::ENOENT | Errno::EACCES) => continue,
            opened => opened.context(format_args!("cannot open {}", stand_in.path.display()))?,
        };
        let is_git_config = stand_in.path.ends_with("config") && file.metadata().is_ok_and(|status| status.is_file());
        let writable = if is_git_config { open(OFlag::O_RDWR | OFlag::O_NONBLOCK).ok() } else { None };
        targets.push(Target { stand_in, file, writable, owner: (geteuid().as_raw(), getegid().as_raw()) });
    }
    Ok(targets)
}

/// Mounts a stand-in over each target, which needs `CAP_SYS_ADMIN`. Returns the targets that are git configuration
/// files.
pub(crate) fn cover(targets: Vec<Target<'_>>) -> Result<Vec<Covered>> {
    if targets.is_empty() {
        return Ok(Vec::new());
    }
    // Each file takes a page, and pages have up to 64 KiB.
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some(STAND_IN_SOURCE), SCRATCH, Some("tmpfs"), flags, Some("nr_blocks=4096,mode=0700"))
        .context("cannot mount the run's stand-ins")?;
    let mut covered = Vec::new();
    for Target { stand_in, file, writable, owner } in targets {
        let failure = format!("cannot hide {}", stand_in.path.display());
        // The stand-in has the same path within the tmpfs as the real file has on the host. That is how an event about
        // it is matched with the real file's rules.
        let copy: PathBuf = Path::new(SCRATCH).iter().chain(stand_in.path.iter().skip(1)).collect();
        let make = || {
            copy.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(&copy, &stand_in.content)?;
            // The stand-in keeps the real file's execute bits, since git would report a different one as a change.
            fs::set_permissions(&copy, fs::Permissions::from_mode(file.metadata()?.mode() & 0o777 | 0o600))?;
            chown(&copy, Some(owner.0), Some(owner.1))?;
            File::options().read(true).write(true).open(&copy)
        };
        let shown = make().context(&failure)?;
        // The mount goes by descriptor, so that root never resolves a path that the user chose.
        let point = format!("/proc/self/fd/{}", file.as_raw_fd());
        mount(Some(&copy), point.as_str(), NONE, MsFlags::MS_BIND, NONE).context(&failure)?;
        if let Some(real) = writable {
            covered.push(Covered { path: stand_in.path.clone(), real, shown });
        }
    }
    umount2(SCRATCH, MntFlags::MNT_DETACH).context("cannot put the run's stand-ins in place")?;
    Ok(covered)
}
