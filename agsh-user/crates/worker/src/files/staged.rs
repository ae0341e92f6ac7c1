//! A new file that gets its name only once it is whole and on the disk.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt as _, OpenOptionsExt as _, PermissionsExt as _, fchown};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, RenameFlags};
use nix::unistd::linkat;

use crate::files::lock::LockedFile;
use crate::files::target::{Target, Temporary, proc_fd_path, rename};

pub(crate) struct StagedFile<'a> {
    /// First, so that the name goes before the lock does.
    name: Option<Temporary<'a>>,
    pub locked: LockedFile,
    target: &'a Target<'a>,
}

impl<'a> StagedFile<'a> {
    pub(crate) fn new(target: &'a Target<'a>, mode: u32) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).mode(mode);
        let (name, file) = match options.clone().custom_flags(libc::O_TMPFILE).open(target.directory()) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                let name = target.temporary()?;
                let file = options.create_new(true).open(&name.path)?;
                (Some(name), file)
            }
            opened => (None, opened?),
        };
        Ok(Self { name, locked: LockedFile::try_new(file).ok_or(ErrorKind::WouldBlock)?, target })
    }

    pub(crate) fn file(&self) -> &File {
        &self.locked.file
    }

    fn link(&self, path: &Path) -> nix::Result<()> {
        linkat(AT_FDCWD, &proc_fd_path(self.file()), AT_FDCWD, path, AtFlags::AT_SYMLINK_FOLLOW)
    }

    /// Gives it a temporary name, if it has none.
    pub(crate) fn name(&mut self) -> io::Result<PathBuf> {
        if let Some(name) = &self.name {
            return Ok(name.path.clone());
        }
        let name = self.target.temporary()?;
        self.link(&name.path)?;
        Ok(self.name.insert(name).path.clone())
    }

    /// Removes the temporary name, and with it any file that was exchanged for this one.
    pub(crate) fn remove_name(&mut self) {
        self.name = None;
    }

    /// Fails with `EEXIST` if something is in its place.
    pub(crate) fn add(&self) -> nix::Result<()> {
        let target = &self.target.path;
        let Some(name) = &self.name else { return self.link(target) };
        match rename(&name.path, target, RenameFlags::RENAME_NOREPLACE) {
            // Some file systems take no flags.
            Err(Errno::EINVAL) if target.symlink_metadata().is_ok() => Err(Errno::EEXIST),
            Err(Errno::EINVAL) => rename(&name.path, target, RenameFlags::empty()),
            renamed => renamed,
        }
    }
}

/// Whether `error` says that no new file can be brought to this place, and not that the disk or the run is failing.
pub(crate) fn cannot_be_staged(error: &io::Error) -> bool {
    use libc::{EACCES, EBUSY, EINVAL, ENOENT, EOPNOTSUPP, EPERM, EROFS, EXDEV};
    matches!(error.raw_os_error(), Some(EACCES | EBUSY | EINVAL | ENOENT | EOPNOTSUPP | EPERM | EROFS | EXDEV))
}

/// Gives `file` the owner and group of `original` as far as the user may. Returns whether it has both, and the mode for it.
pub(crate) fn copy_owner(original: &Metadata, file: &File) -> io::Result<(bool, Permissions)> {
    let made = file.metadata()?;
    let has_group = made.gid() == original.gid() || fchown(file, None, Some(original.gid())).is_ok();
    let has_owner = made.uid() == original.uid() || fchown(file, Some(original.uid()), None).is_ok();
    if has_group && has_owner {
        return Ok((true, original.permissions()));
    }
    Ok((false, Permissions::from_mode(original.mode() & !(libc::S_ISUID | libc::S_ISGID))))
}
