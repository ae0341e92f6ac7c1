//! Covers each secret file with a copy that holds no secret.

use std::fs::{self, File};
use std::os::fd::AsRawFd as _;
use std::os::unix::fs::{MetadataExt as _, PermissionsExt as _};
use std::path::{Path, PathBuf};

use agsh_base::error::{Context as _, Result};
use agsh_policy::{STAND_IN_SOURCE, StandIn};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::unistd::{getegid, geteuid};

use crate::handles::Covered;

/// The copies need a file system of their own, which is mounted here until they are in place.
const SCRATCH: &str = "/dev/pts";
const NONE: Option<&str> = None;

/// A secret file that has been opened with the rights of the run's user.
pub(crate) struct Target<'a> {
    stand_in: &'a StandIn,
    file: File,
    /// For git's settings, which the worker goes on writing.
    writable: Option<File>,
    owner: (u32, u32),
}

/// Must be called as the run's user, in the run's mount namespace. A file that has gone since is left out.
pub(crate) fn open(stand_ins: &[StandIn]) -> Result<Vec<Target<'_>>> {
    let mut targets = Vec::new();
    for stand_in in stand_ins {
        // A sealed path has no links in it, so a link here was put there since.
        let open = |flags: OFlag| {
            let how = OpenHow::new().flags(flags | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
            openat2(AT_FDCWD, &stand_in.path, how).map(File::from)
        };
        let file = match open(OFlag::O_PATH) {
            Err(Errno::ENOENT | Errno::EACCES) => continue,
            opened => opened.context(format_args!("cannot open {}", stand_in.path.display()))?,
        };
        let is_settings = stand_in.path.ends_with("config") && file.metadata().is_ok_and(|status| status.is_file());
        let writable = is_settings.then(|| open(OFlag::O_RDWR | OFlag::O_NONBLOCK).ok()).flatten();
        targets.push(Target { stand_in, file, writable, owner: (geteuid().as_raw(), getegid().as_raw()) });
    }
    Ok(targets)
}

/// Must be called with the right to mount.
pub(crate) fn cover(targets: Vec<Target<'_>>) -> Result<Vec<Covered>> {
    if targets.is_empty() {
        return Ok(Vec::new());
    }
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some(STAND_IN_SOURCE), SCRATCH, Some("tmpfs"), flags, Some("size=16m,mode=0700"))
        .context("cannot mount the run's stand-ins")?;
    let mut covered = Vec::new();
    for Target { stand_in, file, writable, owner } in targets {
        let hiding = format!("cannot hide {}", stand_in.path.display());
        // Under its own path, which is how an event about it finds the real file's rules.
        let copy: PathBuf = Path::new(SCRATCH).iter().chain(stand_in.path.iter().skip(1)).collect();
        let make = || {
            copy.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(&copy, &stand_in.content)?;
            // git notices another mode.
            fs::set_permissions(&copy, fs::Permissions::from_mode(file.metadata()?.mode() & 0o777 | 0o600))?;
            std::os::unix::fs::chown(&copy, Some(owner.0), Some(owner.1))?;
            File::options().read(true).write(true).open(&copy)
        };
        let shown = make().context(&hiding)?;
        // By descriptor, so that root never looks up a name that the user chose.
        let point = format!("/proc/self/fd/{}", file.as_raw_fd());
        mount(Some(&copy), point.as_str(), NONE, MsFlags::MS_BIND, NONE).context(&hiding)?;
        covered.extend(writable.map(|real| Covered { path: stand_in.path.clone(), real, shown }));
    }
    umount2(SCRATCH, MntFlags::MNT_DETACH).context("cannot put the run's stand-ins in place")?;
    Ok(covered)
}
