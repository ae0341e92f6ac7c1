//! A new file that is linked to its final name only after it is fully written and fsynced.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt as _, OpenOptionsExt as _, PermissionsExt as _, fchown};
use std::path::{Path, PathBuf};

use agsh_sys::path::proc_fd_path;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, RenameFlags};
use nix::unistd::linkat;

use crate::files::lock::LockedFile;
use crate::files::target::{Target, Temporary, rename};

pub(crate) struct StagedFile<'a> {
    /// Declared first, so that the temporary name is removed before the lock is released.
    name: Option<Temporary<'a>>,
    pub locked: LockedFile,
    target: &'a Target<'a>,
}

impl<'a> StagedFile<'a> {
    /// Creates an unnamed file with `O_TMPFILE`, or a file with a temporary name where the file system lacks that flag.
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

    /// Returns the file's temporary path. An unnamed file is first linked to one.
    pub(crate) fn name(&mut self) -> io::Result<PathBuf> {
        if let Some(name) = &self.name {
            return Ok(name.path.clone());
        }
        let name = self.target.temporary()?;
        self.link(&name.path)?;
        Ok(self.name.insert(name).path.clone())
    }

    /// Unlinks the temporary name. After an exchange, that removes the old file.
    pub(crate) fn remove_name(&mut self) {
        self.name = None;
    }

    /// Gives the file the target's name. Fails with `EEXIST` if that name exists.
    pub(crate) fn add(&self) -> nix::Result<()> {
        let target = &self.target.path;
        let Some(name) = &self.name else { return self.link(target) };
        match rename(&name.path, target, RenameFlags::RENAME_NOREPLACE) {
            // Some file systems reject all rename flags.
            Err(Errno::EINVAL) if target.symlink_metadata().is_ok() => Err(Errno::EEXIST),
            Err(Errno::EINVAL) => rename(&name.path, target, RenameFlags::empty()),
            renamed => renamed,
        }
    }
}

/// Whether `error` means that a staged file cannot be used at this location, as opposed to a failure of the disk or the
/// run.
pub(crate) fn cannot_be_staged(error: &io::Error) -> bool {
    use libc::{EACCES, EBUSY, EINVAL, ENOENT, EOPNOTSUPP, EPERM, EROFS, EXDEV};
    matches!(error.raw_os_error(), Some(EACCES | EBUSY | EINVAL | ENOENT | EOPNOTSUPP | EPERM | EROFS | EXDEV))
}

/// Gives `file` the owner and group of `original`, as far as the user is permitted to. Returns whether both match, and
/// the mode that `file` should get. That mode has no setuid or setgid bit unless both match.
pub(crate) fn copy_owner(original: &Metadata, file: &File) -> io::Result<(bool, Permissions)> {
    let made = file.metadata()?;
    let has_group = made.gid() == original.gid() || fchown(file, None, Some(original.gid())).is_ok();
    let has_owner = made.uid() == original.uid() || fchown(file, Some(original.uid()), None).is_ok();
    if has_group && has_owner {
        return Ok((true, original.permissions()));
    }
    Ok((false, Permissions::from_mode(original.mode() & !(libc::S_ISUID | libc::S_ISGID))))
}
