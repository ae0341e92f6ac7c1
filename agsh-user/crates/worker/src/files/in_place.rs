//! Overwrites a file that cannot be replaced by a rename. If the worker is killed, the run's caller completes the
//! write. A power failure can leave the file half written.

use std::fs::File;
use std::io;
use std::os::fd::AsFd as _;
use std::os::unix::fs::MetadataExt as _;
use std::time::Duration;

use agsh_jobs::unfinished::{AnnouncedStep, Step, overwrite};
use agsh_sys::lease::Lease;
use nix::errno::Errno;

use crate::files::content::Change;
use crate::files::lock::{KEEPS_CHANGING, LeaseStatus, LockedFile, Retries, Version};
use crate::files::target::Target;
use crate::limiter::JobLimiter;

/// How long to wait for a write lease. After that, whoever has the file open is assumed to be a long-lived reader, such
/// as a pager.
const READER_TIMEOUT: Duration = Duration::from_millis(500);

/// Overwrites the target with the result of `change`. Returns false, without writing, if the file changed concurrently.
pub(crate) fn rewrite(target: &Target<'_>, limiter: &JobLimiter<'_>, change: Change<'_, '_>) -> io::Result<bool> {
    let locked = LockedFile::open(limiter, &target.path, File::options().read(true).write(true))?;
    // A program that opens the file during the write lease blocks, and then sees the complete new content.
    let retries = Retries::within(limiter, READER_TIMEOUT);
    while locked.lease(Lease::Write) == LeaseStatus::Busy && !retries.is_over() {
        if retries.pause(KEEPS_CHANGING).is_err() {
            // Running out of time is not an error here, but a cancellation or an exceeded limit is.
            limiter.check()?;
        }
    }
    let before = locked.file.metadata()?;
    let content = change(&locked.file)?;
    if content.is_unchanged() {
        return Ok(true);
    }
    let _step = announce(target, &locked.file, &content.new)?;
    let now = locked.file.metadata()?;
    if Version::of(&now) != Version::of(&before) || now.nlink() > 1 || !locked.is_at(&target.path) {
        return Ok(false);
    }
    overwrite(&locked.file, &content.new)?;
    Ok(true)
}

/// Overwrites a file whose mode lets the user write it but not read it.
pub(crate) fn write_unreadable(
    target: &Target<'_>,
    limiter: &JobLimiter<'_>,
    change: Change<'_, '_>,
) -> io::Result<()> {
    let locked = LockedFile::open(limiter, &target.path, File::options().write(true))?;
    if locked.file.metadata()?.nlink() > 1 {
        return Err(Errno::EACCES.into());
    }
    write(target, &locked.file, &change(&locked.file)?.new)
}

pub(crate) fn write(target: &Target<'_>, file: &File, content: &[u8]) -> io::Result<()> {
    let _step = announce(target, file, content)?;
    overwrite(file, content)
}

fn announce<'a>(target: &Target<'a>, file: &File, content: &[u8]) -> io::Result<AnnouncedStep<'a>> {
    target.steps.announce(Step::Overwrite(content.to_vec().into()), file.as_fd())
}
