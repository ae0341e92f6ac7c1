//! The mounts of the Landlock tier, in the run's own user and mount namespace.
//!
//! Landlock has no deny rules, and does not control changes to modes or times. Mounts enforce both, for the files that
//! exist when the run starts.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::{AsRawFd as _, OwnedFd};
use std::path::{Path, PathBuf};

use agsh_base::error::{Context as _, Error, Result};
use agsh_ipc::setup::Setup;
use agsh_landlock::mounts::{MountRestriction, RestrictingMounts};
use agsh_landlock::paths::SHARED_MEMORY;
use agsh_policy::{Mounts, StandIn};
use agsh_sys::mount::{attach, copy, restrict};
use landlock::{AccessFs, PathBeneath, RulesetCreated, RulesetCreatedAttr as _};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat, openat2};
use nix::mount::{MsFlags, mount};
use nix::sys::stat::{Mode, mkdirat};

use crate::handles::Covered;
use crate::{mounts, stand_ins};

/// How many mounts one run may add. Each costs kernel memory and start-up time, and `fs.mount-max` is 100,000.
const MAX_MOUNTS: usize = 10_000;

/// Mounts the run's own `/dev/pts` and `/dev/shm`, and returns the latter if it was mounted. Call this before making
/// the Landlock rules, since they must refer to the new directories.
pub(crate) fn make_private(setup: &Setup) -> Result<Option<OwnedFd>> {
    if Path::new("/dev/pts").is_dir() {
        mounts::mount_terminals()?;
    }
    let shared = Path::new(SHARED_MEMORY);
    let has_kept_path = setup.kept.iter().any(|kept| kept.starts_with(shared));
    if has_kept_path || !shared.is_dir() || !setup.private.iter().any(|private| private == shared) {
        return Ok(None);
    }
    mounts::mount_private(setup, shared).map(Some)
}

/// Makes everything but the `writable` paths read-only, and mounts `covers` and `stand_ins`.
pub(crate) fn arrange(
    writable: &BTreeSet<PathBuf>,
    covers: &RestrictingMounts,
    stand_ins: &[StandIn],
) -> Result<Vec<Covered>> {
    // Only the outermost writable paths get a mount, since a rename cannot cross from one mount to another.
    let is_outermost = |path: &&PathBuf| !path.ancestors().skip(1).any(|above| writable.contains(above));
    let roots: BTreeSet<&Path> = writable.iter().filter(is_outermost).map(PathBuf::as_path).collect();
    let is_writable = |path: &Path| path.ancestors().any(|above| roots.contains(above));

    let mut covers = with_aliases(covers)?;
    covers.retain(|(cover, path)| *cover != MountRestriction::ReadOnly || is_writable(path));
    // Renaming a directory above a covered path would free that path for a new file, so such directories are pinned.
    let ancestors = covers.iter().flat_map(|(_, path)| path.ancestors().skip(1));
    let pins: BTreeSet<&Path> = ancestors.filter(|path| is_writable(path) && !roots.contains(path)).collect();
    if roots.len() + covers.len() + pins.len() > MAX_MOUNTS {
        return Err(Error::new(format!(
            "the manifest's write grants and denies take over {MAX_MOUNTS} mounts in the landlock tier; name \
             directories instead of files"
        )));
    }

    let blanks = Blanks::make()?;
    confine_writes(&roots, &pins)?;
    let shown: BTreeSet<_> = stand_ins.iter().map(|stand_in| &stand_in.path).collect();
    for (cover, path) in covers.iter().filter(|(_, path)| !shown.contains(path)) {
        mount_over(path, *cover, &blanks)?;
    }
    let covered = stand_ins::cover(stand_ins::open(stand_ins)?)?;
    for path in shown {
        mount_over(path, MountRestriction::ReadOnly, &blanks)?;
    }
    Ok(covered)
}

fn mount_over(path: &Path, cover: MountRestriction, blanks: &Blanks) -> Result<()> {
    let Some(target) = open(path)? else { return Ok(()) };
    let failure = format_args!("cannot mount over {} in the run", path.display());
    let (source, flags) = match cover {
        MountRestriction::NoExec => (&target, libc::MOUNT_ATTR_NOEXEC),
        MountRestriction::ReadOnly => (&target, libc::MOUNT_ATTR_RDONLY),
        MountRestriction::Hidden if target.metadata().context(failure)?.is_dir() => {
            (&blanks.directory, libc::MOUNT_ATTR_RDONLY)
        }
        MountRestriction::Hidden => (&blanks.file, libc::MOUNT_ATTR_RDONLY),
    };
    let tree = copy(source).context(failure)?;
    restrict(&tree, flags).and_then(|()| attach(&tree, &target)).context(failure)
}

/// Lets the run read each stand-in. A stand-in is a different inode from the denied file beneath it, so it needs its
/// own rule.
pub(crate) fn grant_stand_ins(ruleset: &mut RulesetCreated, stand_ins: &[StandIn]) -> Result<()> {
    for StandIn { path, content } in stand_ins {
        let Some(file) = open(path)? else { continue };
        // If the path was replaced just now, it leads to a real secret file. So the rule is added only if the content
        // is the stand-in's.
        let has_same_size = file.metadata().is_ok_and(|found| found.is_file() && found.len() == content.len() as u64);
        let by_descriptor = format!("/proc/self/fd/{}", file.as_raw_fd());
        if has_same_size && std::fs::read(by_descriptor).is_ok_and(|found| found == *content) {
            let rule = PathBeneath::new(file, AccessFs::ReadFile);
            (&mut *ruleset).add_rule(rule).context(format_args!("cannot grant {} with Landlock", path.display()))?;
        }
    }
    Ok(())
}

/// Returns `covers`, repeated at every other path at which the host has mounted the same files. Landlock's rules apply
/// to inodes, so they grant a file at those paths too.
fn with_aliases(covers: &RestrictingMounts) -> Result<BTreeSet<(MountRestriction, PathBuf)>> {
    let mounts = Mounts::parse(&mounts::read_mountinfo()?).context("cannot read the run's mounts")?;
    let mut all = BTreeSet::new();
    for (cover, path) in covers.iter() {
        all.insert((*cover, path.clone()));
        if let Some((device, within)) = mounts.locate(path) {
            all.extend(mounts.aliases(device, &within).into_iter().map(|alias| (*cover, alias)));
        }
    }
    Ok(all)
}

/// Makes every mount read-only, puts writable copies back on `roots`, and keeps the directories in `pins` from being
/// renamed.
///
/// The kernel refuses to rename a directory that is a mount point anywhere in the caller's namespace. So each pin is a
/// mount that lies beneath the writable copy. The run never crosses it, and can still rename files in and out.
fn confine_writes(roots: &BTreeSet<&Path>, pins: &BTreeSet<&Path>) -> Result<()> {
    let top = Path::new("/");
    let mut copies = Vec::new();
    // If `/` itself is writable, nothing is made read-only: a writable copy mounted on `/` would not become the
    // process's root.
    if !roots.contains(top) {
        for &root in roots {
            let Some(source) = open(root)? else { continue };
            copies.push((root, copy(&source).context(format_args!("cannot keep {} writable", root.display()))?));
        }
        restrict(&File::from(mounts::open_no_symlinks(top)?), libc::MOUNT_ATTR_RDONLY)
            .context("cannot make the run's mounts read-only")?;
    }
    for &pin in pins {
        let Some(directory) = open(pin)? else { continue };
        copy(&directory)
            .and_then(|tree| attach(&tree, &directory))
            .context(format_args!("cannot pin {}", pin.display()))?;
    }
    for (root, tree) in copies {
        attach(&tree, &mounts::open_no_symlinks(root)?)
            .context(format_args!("cannot keep {} writable", root.display()))?;
    }
    Ok(())
}

/// Opens `path` with `O_PATH`, or returns `None` if the run cannot reach anything by that path. A symlink in the last
/// component is opened and not followed.
fn open(path: &Path) -> Result<Option<File>> {
    let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    match openat2(AT_FDCWD, path, OpenHow::new().flags(flags).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS)) {
        Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP | Errno::EACCES) => Ok(None),
        opened => Ok(Some(opened.context(format_args!("cannot open {}", path.display()))?.into())),
    }
}

/// The empty file and directory that are mounted over denied paths. Both have mode 0, and a read-only mount keeps their
/// owner from changing that.
struct Blanks {
    file: File,
    directory: File,
}

impl Blanks {
    /// Creates both in a small tmpfs. Before Linux 6.15 only an attached mount can be cloned, so the tmpfs stays
    /// mounted on `/proc`, hidden beneath a clone of the real `/proc`.
    fn make() -> Result<Self> {
        let failure = "cannot make the files that hide denied ones";
        let place = Path::new("/proc");
        let real_proc = copy(&mounts::open_no_symlinks(place)?).context(failure)?;
        mount(Some("agsh"), place, Some("tmpfs"), MsFlags::MS_NOEXEC, Some("size=4k")).context(failure)?;
        let top = mounts::open_no_symlinks(place)?;
        mkdirat(&top, "directory", Mode::empty()).context(failure)?;
        openat(&top, "file", OFlag::O_CREAT | OFlag::O_CLOEXEC, Mode::empty()).context(failure)?;
        let open = |name| openat(&top, name, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).context(failure);
        let blanks = Self { file: open("file")?.into(), directory: open("directory")?.into() };
        attach(&real_proc, &top).context(failure)?;
        Ok(blanks)
    }
}
