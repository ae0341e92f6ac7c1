//! The mounts of the Landlock tier, in a user and mount namespace of the run's own. Landlock has no denies, and does
//! not see a change of modes or times. Mounts hold both, for what exists when the run starts.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::{AsRawFd as _, OwnedFd};
use std::path::{Path, PathBuf};

use agsh_base::error::{Context as _, Error, Result};
use agsh_ipc::setup::Setup;
use agsh_landlock::covers::{Cover, Covers};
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

/// The mounts that one run may add. Each costs kernel memory and time at the start, and `fs.mount-max` is 100,000.
const MAX_MOUNTS: usize = 10_000;

/// Mounts the run's own terminals and `/dev/shm`, and returns the latter. It comes before Landlock's rules are made,
/// since those are for the directories that it puts in place.
pub(crate) fn make_private(setup: &Setup) -> Result<Option<OwnedFd>> {
    if Path::new("/dev/pts").is_dir() {
        mounts::mount_terminals()?;
    }
    let shared = Path::new(SHARED_MEMORY);
    let holds_a_grant = setup.kept.iter().any(|kept| kept.starts_with(shared));
    if holds_a_grant || !shared.is_dir() || !setup.private.iter().any(|private| private == shared) {
        return Ok(None);
    }
    mounts::mount_private(setup, shared).map(Some)
}

/// Makes all but the `writable` paths read-only, and mounts `covers` and `stand_ins`.
pub(crate) fn arrange(writable: &BTreeSet<PathBuf>, covers: &Covers, stand_ins: &[StandIn]) -> Result<Vec<Covered>> {
    // One mount for each outermost path, since a rename cannot cross from one mount to another.
    let is_outermost = |path: &&PathBuf| !path.ancestors().skip(1).any(|above| writable.contains(above));
    let roots: BTreeSet<&Path> = writable.iter().filter(is_outermost).map(PathBuf::as_path).collect();
    let is_writable = |path: &Path| path.ancestors().any(|above| roots.contains(above));

    let mut covers = with_aliases(covers)?;
    covers.retain(|(cover, path)| *cover != Cover::ReadOnly || is_writable(path));
    let on_the_way = covers.iter().flat_map(|(_, path)| path.ancestors().skip(1));
    let pins: BTreeSet<&Path> = on_the_way.filter(|path| is_writable(path) && !roots.contains(path)).collect();
    if roots.len() + covers.len() + pins.len() > MAX_MOUNTS {
        return Err(Error::new(format!(
            "the manifest's write grants and denies take over {MAX_MOUNTS} mounts in the landlock tier; name directories \
             instead of files"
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
        mount_over(path, Cover::ReadOnly, &blanks)?;
    }
    Ok(covered)
}

fn mount_over(path: &Path, cover: Cover, blanks: &Blanks) -> Result<()> {
    let Some(target) = open(path)? else { return Ok(()) };
    let covering = format_args!("cannot mount over {} in the run", path.display());
    let (source, flags) = match cover {
        Cover::NoExec => (&target, libc::MOUNT_ATTR_NOEXEC),
        Cover::ReadOnly => (&target, libc::MOUNT_ATTR_RDONLY),
        Cover::Hidden if target.metadata().context(covering)?.is_dir() => (&blanks.directory, libc::MOUNT_ATTR_RDONLY),
        Cover::Hidden => (&blanks.file, libc::MOUNT_ATTR_RDONLY),
    };
    let tree = copy(source).context(covering)?;
    restrict(&tree, flags).and_then(|()| attach(&tree, &target)).context(covering)
}

/// Lets the run read each stand-in. It is another inode than the file beneath it, which is denied.
pub(crate) fn grant_stand_ins(ruleset: &mut RulesetCreated, stand_ins: &[StandIn]) -> Result<()> {
    for StandIn { path, content } in stand_ins {
        let Some(file) = open(path)? else { continue };
        // The real file is there instead if it was replaced just now.
        let has_its_size = file.metadata().is_ok_and(|found| found.is_file() && found.len() == content.len() as u64);
        if has_its_size && std::fs::read(format!("/proc/self/fd/{}", file.as_raw_fd())).is_ok_and(|it| it == *content) {
            let rule = PathBeneath::new(file, AccessFs::ReadFile);
            (&mut *ruleset).add_rule(rule).context(format_args!("cannot grant {} with Landlock", path.display()))?;
        }
    }
    Ok(())
}

/// Landlock's rules are for inodes, so they also grant a file at each other place where the host has mounted it.
fn with_aliases(covers: &Covers) -> Result<BTreeSet<(Cover, PathBuf)>> {
    let mounts = Mounts::parse(&mounts::list()?).context("cannot read the run's mounts")?;
    let mut all = BTreeSet::new();
    for (cover, path) in covers.iter() {
        all.insert((*cover, path.clone()));
        if let Some((device, within)) = mounts.locate(path) {
            all.extend(mounts.aliases(device, &within).into_iter().map(|alias| (*cover, alias)));
        }
    }
    Ok(all)
}

/// Makes every mount read-only, and puts writable copies back on `roots`. No directory of `pins` can then be renamed.
///
/// The kernel refuses to rename a directory that is a mount point anywhere in the caller's namespace. So the pins go
/// beneath the writable copies, where the run never crosses them, and files can still be renamed in and out.
fn confine_writes(roots: &BTreeSet<&Path>, pins: &BTreeSet<&Path>) -> Result<()> {
    let top = Path::new("/");
    let mut copies = Vec::new();
    // A mount on `/` would not become the process's root.
    if !roots.contains(top) {
        for &root in roots {
            let Some(source) = open(root)? else { continue };
            copies.push((root, copy(&source).context(format_args!("cannot keep {} writable", root.display()))?));
        }
        restrict(&File::from(mounts::open_real(top)?), libc::MOUNT_ATTR_RDONLY)
            .context("cannot make the run's mounts read-only")?;
    }
    for &pin in pins {
        let Some(directory) = open(pin)? else { continue };
        copy(&directory)
            .and_then(|tree| attach(&tree, &directory))
            .context(format_args!("cannot pin {}", pin.display()))?;
    }
    for (root, tree) in copies {
        attach(&tree, &mounts::open_real(root)?).context(format_args!("cannot keep {} writable", root.display()))?;
    }
    Ok(())
}

/// `None` if the run cannot reach anything by this name. A link at the end is opened and not followed.
fn open(path: &Path) -> Result<Option<File>> {
    let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    match openat2(AT_FDCWD, path, OpenHow::new().flags(flags).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS)) {
        Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP | Errno::EACCES) => Ok(None),
        opened => Ok(Some(opened.context(format_args!("cannot open {}", path.display()))?.into())),
    }
}

/// What hides a denied path. Both have mode 0, which a read-only mount keeps their owner from changing.
struct Blanks {
    file: File,
    directory: File,
}

impl Blanks {
    /// Before Linux 6.15 only an attached mount can be copied, so their tmpfs stays beneath a copy of `/proc`.
    fn make() -> Result<Self> {
        let making = "cannot make the files that hide denied ones";
        let place = Path::new("/proc");
        let processes = copy(&mounts::open_real(place)?).context(making)?;
        mount(Some("agsh"), place, Some("tmpfs"), MsFlags::MS_NOEXEC, Some("size=4k")).context(making)?;
        let top = mounts::open_real(place)?;
        mkdirat(&top, "directory", Mode::empty()).context(making)?;
        openat(&top, "file", OFlag::O_CREAT | OFlag::O_CLOEXEC, Mode::empty()).context(making)?;
        let open = |name| openat(&top, name, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).context(making);
        let blanks = Self { file: open("file")?.into(), directory: open("directory")?.into() };
        attach(&processes, &top).context(making)?;
        Ok(blanks)
    }
}
