//! Keeps other writers away from a file: the verbs of every run by `flock`, and programs that take no lock by a lease.

use std::fs::{File, Metadata, OpenOptions, TryLockError};
use std::io;
use std::os::fd::AsFd as _;
use std::os::unix::fs::MetadataExt as _;
use std::path::Path;
use std::time::{Duration, Instant};

use agsh_sys::lease::{self, Lease};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::statfs::fstatfs;

use crate::files::open::{LOCK_TIMEOUT, POLL_INTERVAL, open_regular};
use crate::limiter::JobLimiter;

/// A program that keeps a file open for longer is likely to keep it for good.
const WRITER_TIMEOUT: Duration = Duration::from_secs(2);
/// NFS, CIFS and SMB2 refuse a lease that their server has not delegated, whether or not the file is open.
const REMOTE_FILE_SYSTEMS: [i64; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];

pub(crate) const KEEPS_CHANGING: &str = "the file changed each time that agsh tried. Nothing was written; try again";
const IS_LOCKED: &str = "another program holds a lock on it, so the file may have changed. Nothing was written; \
    try again";
const IS_OPEN: &str = "another program has it open for writing, and would lose what it writes if the file changed \
    now. Nothing was written; try again when that program is done";

/// A limit on the time that a call spends on trying again.
pub(crate) struct Retries<'a> {
    limiter: &'a JobLimiter<'a>,
    deadline: Instant,
}

impl<'a> Retries<'a> {
    pub(crate) fn within(limiter: &'a JobLimiter<'a>, time: Duration) -> Self {
        Self { limiter, deadline: Instant::now() + time }
    }

    pub(crate) fn for_writers(limiter: &'a JobLimiter<'a>) -> Self {
        Self::within(limiter, WRITER_TIMEOUT)
    }

    pub(crate) fn is_over(&self) -> bool {
        Instant::now() >= self.deadline
    }

    /// Waits before the next try, or fails with `why` if the time is used up.
    pub(crate) fn pause(&self, why: &str) -> io::Result<()> {
        self.limiter.check()?;
        if self.is_over() {
            return Err(io::Error::other(why));
        }
        std::thread::sleep(POLL_INTERVAL);
        Ok(())
    }
}

/// What differs after a write to a file, or after another has taken its name.
#[derive(PartialEq, Eq)]
pub(crate) struct Version {
    identity: (u64, u64),
    size: u64,
    modified: (i64, i64),
}

impl Version {
    pub(crate) fn of(metadata: &Metadata) -> Self {
        Self { identity: identity(metadata), size: metadata.len(), modified: (metadata.mtime(), metadata.mtime_nsec()) }
    }
}

pub(crate) fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LeaseStatus {
    Yes,
    /// Another program has the file open.
    Busy,
    /// The file is another user's, or its file system has no leases.
    Unavailable,
}

/// An open file with an exclusive `flock`, if its file system has those.
pub(crate) struct LockedFile {
    pub file: File,
}

impl LockedFile {
    /// `None` if the lock is taken.
    pub(crate) fn try_new(file: File) -> Option<Self> {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => None,
            Ok(()) | Err(TryLockError::Error(_)) => Some(Self { file }),
        }
    }

    /// Locks the file that is at `path` once the lock is had. It is closed between tries, so that the holder can get a lease.
    pub(crate) fn open(limiter: &JobLimiter<'_>, path: &Path, options: &mut OpenOptions) -> io::Result<Self> {
        let retries = Retries::within(limiter, LOCK_TIMEOUT);
        loop {
            let (file, _) = open_regular(path, options, libc::O_NOFOLLOW)?;
            if let Some(locked) = Self::try_new(file)
                && locked.is_at(path)
            {
                return Ok(locked);
            }
            retries.pause(IS_LOCKED)?;
        }
    }

    pub(crate) fn is_at(&self, path: &Path) -> bool {
        match (self.file.metadata(), path.symlink_metadata()) {
            (Ok(own), Ok(named)) => identity(&own) == identity(&named),
            _ => false,
        }
    }

    /// Only its owner may set this flag. A user namespace shows all other owners under one uid, which may be the run's.
    pub(crate) fn is_own(&self) -> bool {
        fcntl(&self.file, FcntlArg::F_SETFL(OFlag::O_NOATIME)).is_ok()
    }

    pub(crate) fn lease(&self, kind: Lease) -> LeaseStatus {
        let is_remote = || fstatfs(&self.file).is_ok_and(|it| REMOTE_FILE_SYSTEMS.contains(&it.filesystem_type().0));
        match lease::set(self.file.as_fd(), kind) {
            Ok(()) => LeaseStatus::Yes,
            Err(Errno::EAGAIN) if !is_remote() => LeaseStatus::Busy,
            Err(_) => LeaseStatus::Unavailable,
        }
    }

    /// Waits until no program has the file open for writing. With a lease, whoever opens it so next waits in turn.
    pub(crate) fn exclude_writers(&self, retries: &Retries<'_>) -> io::Result<LeaseStatus> {
        loop {
            match self.lease(Lease::Read) {
                LeaseStatus::Busy => retries.pause(IS_OPEN)?,
                leased => return Ok(leased),
            }
        }
    }

    /// Whether a program has begun to open the file for writing since [`Self::exclude_writers`] gave `leased`.
    pub(crate) fn has_waiting_writer(&self, leased: LeaseStatus) -> bool {
        leased == LeaseStatus::Yes && !lease::is_intact(self.file.as_fd(), Lease::Read)
    }

    pub(crate) fn release_lease(&self) {
        let _ = lease::set(self.file.as_fd(), Lease::None);
    }
}

/// Closing would not do, since a fork of the worker may have a copy of the descriptor.
impl Drop for LockedFile {
    fn drop(&mut self) {
        self.release_lease();
        let _ = self.file.unlock();
    }
}
