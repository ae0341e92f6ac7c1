//! Moves a tree that cannot be renamed. It is copied with all the metadata that `mv` preserves, and then each source
//! entry is removed if it has not changed since.

use std::collections::HashMap;
use std::fs::{self, File, FileTimes, Metadata};
use std::io::{self, BufReader, Read as _, Seek as _, SeekFrom};
use std::os::fd::AsFd as _;
use std::os::unix::fs::{DirBuilderExt as _, MetadataExt as _, OpenOptionsExt as _, lchown, symlink};
use std::path::{Path, PathBuf};

use agsh_common::rights::Rights;
use agsh_jobs::details::Kind;
use agsh_jobs::job::Failure;
use agsh_jobs::unfinished::sync;
use agsh_sys::attributes;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, RenameFlags};
use nix::sys::stat::{Mode, SFlag, UtimensatFlags, mknod, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::{Whence, lseek};

use crate::files::failure::failure;
use crate::files::list::kind_of;
use crate::files::lock::{LockedFile, Retries, Version, identity};
use crate::files::remove::{remove_one, remove_tree};
use crate::files::staged::{StagedFile, copy_owner};
use crate::files::target::{Target, WriteMethod, rename, sync_directory};
use crate::files::traverse::{Visit, traverse};
use crate::limiter::JobLimiter;
use crate::state::Worker;

const CHUNK_BYTES: usize = 256 << 10;
/// The estimated memory for remembering one entry, not counting its path.
const BYTES_PER_NAME: usize = 400;

struct Mover<'a> {
    worker: &'a Worker,
    limiter: &'a JobLimiter<'a>,
    /// Whether the destination is an existing file, which the copy replaces.
    replaces: bool,
    /// The metadata of each source entry from before it was copied.
    copied: HashMap<PathBuf, Metadata>,
    remembered_bytes: usize,
    /// The path of the first copy of each hard-linked file, by the source's device and inode numbers.
    linked: HashMap<(u64, u64), PathBuf>,
}

/// Moves `from` to `to` by copying. Both must be real paths.
pub(crate) fn copy_and_remove(
    worker: &Worker,
    limiter: &JobLimiter<'_>,
    (from, kind): (&Path, Kind),
    to: &Path,
    overwrite: bool,
) -> Result<(), Failure> {
    let replaces = overwrite && to.symlink_metadata().is_ok();
    let mut mover =
        Mover { worker, limiter, replaces, copied: HashMap::new(), remembered_bytes: 0, linked: HashMap::new() };
    let copied = traverse(limiter, (from, kind), |path, step| mover.copy(path, &new_location(path, from, to), step));
    if copied.is_err() && kind == Kind::Directory && !mover.copied.is_empty() {
        let _ = remove_tree(&worker.children.path_check, &limiter.uninterruptible(), (to, kind));
    }
    copied?;
    sync_directory(worker, to.parent().unwrap_or(to)).map_err(failure("move to", to, right_to_create(kind)))?;
    traverse(limiter, (from, kind), |path, step| mover.remove(path, step))
        .map_err(|failure| Failure::new(format!("the copy at the new name is whole, but agsh {}", failure.message)))
}

pub(super) fn right_to_create(kind: Kind) -> Rights {
    if kind == Kind::Directory { Rights::WRITE_DIR } else { Rights::WRITE }
}

/// Returns the new location of `path` after `from` is moved to `to`.
pub(super) fn new_location(path: &Path, from: &Path, to: &Path) -> PathBuf {
    to.iter().chain(path.strip_prefix(from).unwrap_or(path)).collect()
}

impl Mover<'_> {
    fn copy(&mut self, path: &Path, new: &Path, step: Visit) -> Result<(), Failure> {
        let path_check = &self.worker.children.path_check;
        let kind = if let Visit::Leaf(kind) = step { kind } else { Kind::Directory };
        let need = right_to_create(kind);
        let unreadable = failure("read", path, Rights::READ);
        let unwritable = failure("create", new, need);
        self.remembered_bytes += BYTES_PER_NAME + path.as_os_str().len();
        self.limiter.check_memory(self.remembered_bytes as u64).map_err(&unwritable)?;
        let source = path_check.check_entry(path, Rights::READ).map_err(&unreadable)?;
        let mut metadata = source.path.symlink_metadata().map_err(&unreadable)?;
        if kind_of(metadata.file_type()) != kind {
            return Err(unreadable(io::Error::other("the file changed during the move")));
        }
        let target = Target::of(self.worker, new, need, false).map_err(&unwritable)?;
        match step {
            Visit::Entering => fs::DirBuilder::new().mode(0o700).create(&target.path).map_err(&unwritable)?,
            Visit::Leaving => {
                let open =
                    |path| File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path);
                let original = open(&source.path).map_err(&unreadable)?;
                let before = self.copied.get(path).unwrap_or(&metadata);
                return open(&target.path)
                    .and_then(|made| copy_metadata((&original, before), &made))
                    .map_err(&unwritable);
            }
            Visit::Leaf(Kind::File) => {
                let original = self.lock(&source.path).map_err(failure("move", path, Rights::READ))?;
                original.release_lease();
                metadata = original.file.metadata().map_err(&unreadable)?;
                if !self.link(&metadata, new, &target) {
                    self.copy_file((&original.file, &metadata), &target).map_err(&unwritable)?;
                }
                if metadata.nlink() > 1 {
                    self.linked.entry(identity(&metadata)).or_insert_with(|| new.into());
                }
            }
            Visit::Leaf(_) if self.replaces => {
                let name = target.temporary().map_err(&unwritable)?;
                copy_special((&source.path, &metadata), &name.path).map_err(&unwritable)?;
                rename(&name.path, &target.path, RenameFlags::empty()).map_err(|errno| unwritable(errno.into()))?;
            }
            Visit::Leaf(_) => copy_special((&source.path, &metadata), &target.path).map_err(&unwritable)?,
        }
        self.copied.insert(path.into(), metadata);
        Ok(())
    }

    fn lock(&self, path: &Path) -> io::Result<LockedFile> {
        let locked = LockedFile::open(self.limiter, path, File::options().read(true))?;
        locked.exclude_writers(&Retries::for_writers(self.limiter))?;
        Ok(locked)
    }

    /// Hard-links `target` to an earlier copy of the same file, if there is one and the manifest allows it. Returns
    /// whether it did.
    fn link(&self, metadata: &Metadata, new: &Path, target: &Target<'_>) -> bool {
        let path_check = &self.worker.children.path_check;
        let Some(first) = self.linked.get(&identity(metadata)) else { return false };
        path_check.keeps_rights(first, new)
            && path_check
                .check_entry(first, Rights::WRITE)
                .and_then(|first| fs::hard_link(&first.path, &target.path))
                .is_ok()
    }

    fn copy_file(&self, (original, metadata): (&File, &Metadata), target: &Target<'_>) -> io::Result<()> {
        let fill = |made: &File| {
            copy_data(self.limiter, original, made, metadata.len())?;
            copy_metadata((original, metadata), made)
        };
        if !self.replaces && target.method == WriteMethod::InPlace {
            let made = File::options().write(true).create_new(true).mode(0o600).open(&target.path)?;
            let filled = fill(&made);
            if filled.is_err() {
                let _ = fs::remove_file(&target.path);
            }
            return filled;
        }
        let mut staged = StagedFile::new(target, 0o600)?;
        fill(staged.file())?;
        if self.replaces {
            rename(&staged.name()?, &target.path, RenameFlags::empty())?;
        } else {
            staged.add()?;
        }
        Ok(())
    }

    fn remove(&self, path: &Path, step: Visit) -> Result<(), Failure> {
        let path_check = &self.worker.children.path_check;
        let check = || {
            let source = path_check.check_entry(path, Rights::REMOVE)?;
            let locked = if step == Visit::Leaf(Kind::File) { Some(self.lock(&source.path)?) } else { None };
            let now = source.path.symlink_metadata()?;
            match self.copied.get(path) {
                Some(copied) if now.is_dir() && copied.is_dir() => Ok(locked),
                Some(copied) if Version::of(copied) == Version::of(&now) => Ok(locked),
                _ => Err(io::Error::other("the file changed during the move, so it stays where it was")),
            }
        };
        let _locked = check().map_err(failure("remove", path, Rights::REMOVE))?;
        if step == Visit::Entering { Ok(()) } else { remove_one(path_check, path, step == Visit::Leaving) }
    }
}

/// Copies a file's data, and preserves its holes.
fn copy_data(limiter: &JobLimiter<'_>, mut from: &File, mut to: &File, size: u64) -> io::Result<()> {
    let mut end = 0;
    loop {
        let start = match lseek(from, end, Whence::SeekData) {
            Err(Errno::ENXIO) => return to.set_len(size),
            start => start?,
        };
        end = lseek(from, start, Whence::SeekHole)?;
        from.seek(SeekFrom::Start(start.cast_unsigned()))?;
        to.seek(SeekFrom::Start(start.cast_unsigned()))?;
        let data = limiter.reader(from.take((end - start).cast_unsigned()));
        io::copy(&mut BufReader::with_capacity(CHUNK_BYTES, data), &mut to)?;
    }
}

/// Gives a file or directory the owner, extended attributes, mode and times of the original, and fsyncs it.
fn copy_metadata((original, metadata): (&File, &Metadata), made: &File) -> io::Result<()> {
    let (_, permissions) = copy_owner(metadata, made)?;
    // Two errors are ignored: the destination may not support extended attributes, and an ACL may name users that the
    // user namespace does not map.
    attributes::copy(original.as_fd(), made.as_fd(), &[Errno::EOPNOTSUPP, Errno::EINVAL])?;
    made.set_permissions(permissions)?;
    made.set_times(FileTimes::new().set_accessed(metadata.accessed()?).set_modified(metadata.modified()?))?;
    sync(made)
}

/// Recreates a symlink, FIFO, socket or device node at `new`, without opening either path.
fn copy_special((original, metadata): (&Path, &Metadata), new: &Path) -> io::Result<()> {
    if metadata.is_symlink() {
        symlink(fs::read_link(original)?, new)?;
    } else {
        mknod(new, SFlag::from_bits_truncate(metadata.mode() & libc::S_IFMT), Mode::empty(), metadata.rdev())?;
        fs::set_permissions(new, metadata.permissions())?;
    }
    let _ = lchown(new, None, Some(metadata.gid()));
    let accessed = TimeSpec::new(metadata.atime(), metadata.atime_nsec());
    let modified = TimeSpec::new(metadata.mtime(), metadata.mtime_nsec());
    Ok(utimensat(AT_FDCWD, new, &accessed, &modified, UtimensatFlags::NoFollowSymlink)?)
}
