//! Replaces the content of a file atomically, without losing concurrent writes by other programs.
//!
//! The new content is first written to a staged file. Then, under a lease, the old file is compared with what was read,
//! and the two files are exchanged. If a program started to open the old file during the exchange, the exchange is
//! undone.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Write as _};
use std::os::fd::AsFd as _;
use std::os::unix::fs::MetadataExt as _;

use agsh_jobs::unfinished::sync;
use agsh_sys::attributes;
use agsh_sys::path::proc_fd_path;
use nix::errno::Errno;
use nix::fcntl::RenameFlags;
use nix::unistd::{AccessFlags, access};

use crate::files::content::{Change, Content, read_from};
use crate::files::in_place;
use crate::files::lock::{KEEPS_CHANGING, LeaseStatus, LockedFile, Retries, Version};
use crate::files::open::{LOCK_TIMEOUT, open_regular};
use crate::files::staged::{StagedFile, cannot_be_staged, copy_owner};
use crate::files::target::{Target, WriteMethod, rename};
use crate::limiter::JobLimiter;
use crate::path_check::PinnedPath;

/// The most data that other programs may append during one attempt and still have carried over to the new file.
const MAX_APPENDED_BYTES: usize = 1 << 20;

enum Outcome {
    Done,
    /// The file changed concurrently, so the attempt must be repeated.
    Changed,
    /// No staged file can replace the target.
    Impossible(io::Error),
}

/// Opens the file for writing, to check its own mode and rules and to get its name into the log. A rename alone would
/// check only the directory.
pub(crate) fn check_writable(target: &PinnedPath) -> io::Result<()> {
    if target.path.metadata().is_ok_and(|found| found.is_file() && found.nlink() > 1) {
        // The BPF hooks deny opening a hard-linked file for writing.
        return Ok(access(&target.path, AccessFlags::W_OK)?);
    }
    open_regular(&target.path, File::options().write(true), target.flags).map(drop)
}

/// Replaces the target's content, atomically if possible and otherwise in place. The file must exist, and must have
/// passed [`check_writable`].
pub(crate) fn rewrite(target: &Target<'_>, limiter: &JobLimiter<'_>, change: Change<'_, '_>) -> io::Result<()> {
    let retries = Retries::within(limiter, LOCK_TIMEOUT);
    let mut may_stage = target.method != WriteMethod::InPlace;
    loop {
        let old = match LockedFile::open(limiter, &target.path, File::options().read(true)) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return in_place::write_unreadable(target, limiter, change);
            }
            opened => opened?,
        };
        let metadata = old.file.metadata()?;
        // A hard-linked file is never written in place. Its other names may be in a package manager's cache, or in the
        // repository that this one was cloned from.
        let is_linked = metadata.nlink() > 1;
        if is_linked || (may_stage && old.is_own()) {
            let content = change(&old.file)?;
            if content.is_unchanged() {
                return Ok(());
            }
            match replace(target, limiter, (&old, &metadata), &content)? {
                Outcome::Done => return Ok(()),
                Outcome::Changed => {}
                Outcome::Impossible(error) if is_linked => {
                    // If a hook also denies this open, the logged denial names the target instead of a temporary file.
                    open_regular(&target.path, File::options().write(true), libc::O_NOFOLLOW)?;
                    return Err(io::Error::other(format!(
                        "it has other hard links, which would change too, and no new file can take its place: {error}"
                    )));
                }
                Outcome::Impossible(_) => {
                    may_stage = false;
                    continue;
                }
            }
            drop(old);
        } else {
            old.exclude_writers(&Retries::for_writers(limiter))?;
            drop(old);
            if in_place::rewrite(target, limiter, change)? {
                return Ok(());
            }
        }
        retries.pause(KEEPS_CHANGING)?;
    }
}

/// Writes `content` to a staged file that has the old file's owner, extended attributes and mode.
fn stage<'a>(
    target: &'a Target<'a>,
    (old, metadata): (&LockedFile, &Metadata),
    content: &[u8],
) -> io::Result<StagedFile<'a>> {
    let staged = StagedFile::new(target, 0o600)?;
    target.remove_stale_files();
    let mut file = staged.file();
    file.write_all(content)?;
    let (has_owner, mode) = copy_owner(metadata, file)?;
    if !has_owner && metadata.nlink() == 1 {
        return Err(Errno::EPERM.into());
    }
    attributes::copy(old.file.as_fd(), file.as_fd(), &[])?;
    file.set_permissions(mode)?;
    sync(file)?;
    Ok(staged)
}

fn replace(
    target: &Target<'_>,
    limiter: &JobLimiter<'_>,
    (old, metadata): (&LockedFile, &Metadata),
    content: &Content<'_>,
) -> io::Result<Outcome> {
    let impossible = |error| if cannot_be_staged(&error) { Ok(Outcome::Impossible(error)) } else { Err(error) };
    let mut staged = match stage(target, (old, metadata), &content.new) {
        Ok(staged) => staged,
        Err(error) => return impossible(error),
    };
    let mut known = content.old.as_deref().map(|read| KnownContent { read, appended: Vec::new() });
    let retries = Retries::for_writers(limiter);
    let (name, leased, version) = loop {
        let leased = old.exclude_writers(&retries)?;
        let now = old.file.metadata()?;
        let mode_and_owner = |metadata: &Metadata| (metadata.mode(), metadata.uid(), metadata.gid());
        if !old.is_at(&target.path) || mode_and_owner(&now) != mode_and_owner(metadata) {
            return Ok(Outcome::Changed);
        }
        if let Some(known) = &mut known
            && !known.copy_appended(&old.file, staged.file())?
        {
            return Ok(Outcome::Changed);
        }
        let name = match staged.name() {
            Ok(name) => name,
            Err(error) => return impossible(error),
        };
        if !old.has_waiting_writer(leased) {
            break (name, leased, Version::of(&now));
        }
        old.release_lease();
        retries.pause(KEEPS_CHANGING)?;
    };

    let appended = known.as_ref().map_or(0, |known| known.appended.len());
    // With the arguments in this order, the last inotify event for the target's name is `IN_MOVED_TO`.
    let exchange = || rename(&target.path, &name, RenameFlags::RENAME_EXCHANGE);
    let exchanged = if target.method == WriteMethod::Exchange { exchange() } else { Err(Errno::EINVAL) };
    let renamed = match exchanged {
        Ok(()) if !old.is_at(&name) || old.has_waiting_writer(leased) => {
            exchange()?;
            old.release_lease();
            return discard_staged(target, limiter, staged, content.new.len() + appended).map(|()| Outcome::Changed);
        }
        Err(Errno::ENOENT) => return Ok(Outcome::Changed),
        // Fall back to a plain rename if the manifest allows no exchange, or the file system rejects rename flags.
        Err(Errno::EINVAL) => rename(&name, &target.path, RenameFlags::empty()),
        exchanged => exchanged,
    };
    if let Err(errno) = renamed {
        return impossible(errno.into());
    }
    staged.remove_name();
    old.release_lease();
    if appended > 0 {
        sync(staged.file())?;
    }
    target.sync(staged.file())?;
    target.notify_watchers();
    if let Some(known) = known
        && metadata.nlink() == 1
    {
        carry_late_writes(target, limiter, (old, &version), &known)?;
    }
    Ok(Outcome::Done)
}

/// The part of the old file's content that the new file accounts for: what was read, and what was appended later and
/// copied.
struct KnownContent<'a> {
    read: &'a [u8],
    appended: Vec<u8>,
}

impl KnownContent<'_> {
    /// Returns the bytes that were appended to `old` since, or `None` if it has changed in any other way.
    fn newly_appended(&self, old: &File) -> io::Result<Option<Vec<u8>>> {
        let now = read_from(old, 0, self.read.len() + MAX_APPENDED_BYTES + 1)?;
        if now.len() > self.read.len() + MAX_APPENDED_BYTES {
            return Ok(None);
        }
        Ok(now.strip_prefix(self.read).and_then(|rest| rest.strip_prefix(&self.appended[..])).map(Into::into))
    }

    /// Copies newly appended bytes from `old` to `new`. Returns false if `old` has changed in any other way.
    fn copy_appended(&mut self, old: &File, mut new: &File) -> io::Result<bool> {
        let Some(rest) = self.newly_appended(old)? else { return Ok(false) };
        new.write_all(&rest)?;
        self.appended.extend(rest);
        Ok(true)
    }
}

fn append(target: &Target<'_>, bytes: &[u8]) -> io::Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    let (mut file, _) = open_regular(&target.path, File::options().append(true), libc::O_NOFOLLOW)?;
    file.write_all(bytes)?;
    sync(&file)
}

/// Discards the staged file after an exchange was undone. A program may have opened it while it had the target's name,
/// so anything appended after its first `len` bytes is copied to the target.
fn discard_staged(target: &Target<'_>, limiter: &JobLimiter<'_>, staged: StagedFile<'_>, len: usize) -> io::Result<()> {
    // A read lease can be taken only through a read-only fd.
    let file = File::open(proc_fd_path(staged.file()))?;
    drop(staged);
    let discarded = LockedFile { file };
    discarded.exclude_writers(&Retries::for_writers(&limiter.uninterruptible()))?;
    append(target, &read_from(&discarded.file, len, MAX_APPENDED_BYTES)?)
}

/// Copies to the target what was appended to the old file after the exchange. That happens when a program resolved the
/// path before the exchange, but had not yet reached the lease, and so opens the old file afterwards.
fn carry_late_writes(
    target: &Target<'_>,
    limiter: &JobLimiter<'_>,
    (old, version): (&LockedFile, &Version),
    known: &KnownContent<'_>,
) -> io::Result<()> {
    let is_closed = matches!(
        old.exclude_writers(&Retries::for_writers(&limiter.uninterruptible())),
        Ok(LeaseStatus::Yes | LeaseStatus::Unavailable)
    );
    if is_closed && Version::of(&old.file.metadata()?) == *version {
        return Ok(());
    }
    let rest = known.newly_appended(&old.file)?;
    append(target, rest.as_deref().unwrap_or_default())?;
    if is_closed && rest.is_some() {
        return Ok(());
    }
    Err(io::Error::other(
        "the file changed just as it was replaced. It has this edit, and may lack another program's; read it again",
    ))
}
