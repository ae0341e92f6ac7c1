//! Excludes other writers from a file. An `flock` excludes the verbs of every run, and a lease excludes programs that
//! take no lock.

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

/// How long a call waits for another program to close a file. A program that keeps it open longer probably never will.
const WRITER_TIMEOUT: Duration = Duration::from_secs(2);
/// The `statfs` magic numbers of NFS, CIFS and SMB2. These refuse a lease that their server has not delegated, even if
/// nobody has the file open.
const REMOTE_FILE_SYSTEMS: [i64; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];

pub(crate) const KEEPS_CHANGING: &str = "the file changed each time that agsh tried. Nothing was written; try again";
const IS_LOCKED: &str = "another program holds a lock on it, so the file may have changed. Nothing was written; \
    try again";
const IS_OPEN: &str = "another program has it open for writing, and would lose what it writes if the file changed \
    now. Nothing was written; try again when that program is done";

/// Bounds the time that a call spends in a retry loop.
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

    /// Sleeps before the next attempt. Fails with the message `why` once the deadline has passed.
    pub(crate) fn pause(&self, why: &str) -> io::Result<()> {
        self.limiter.check()?;
        if self.is_over() {
            return Err(io::Error::other(why));
        }
        std::thread::sleep(POLL_INTERVAL);
        Ok(())
    }
}

/// The metadata that changes when a file is written or replaced.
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

/// Returns the device and inode numbers.
pub(crate) fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LeaseStatus {
    Yes,
    /// Another program has the file open.
    Busy,
    /// The file belongs to another user, or its file system does not support leases.
    Unavailable,
}

/// An open file that holds an exclusive `flock`, if its file system supports that.
pub(crate) struct LockedFile {
    pub file: File,
}

impl LockedFile {
    /// Returns `None` if the file is already locked.
    pub(crate) fn try_new(file: File) -> Option<Self> {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => None,
            Ok(()) | Err(TryLockError::Error(_)) => Some(Self { file }),
        }
    }

    /// Opens and locks `path`, and retries until the locked file is the one at `path`. The file is closed between
    /// attempts, since an open fd would keep the lock's holder from taking a lease.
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

    /// Whether the run's user owns the file, tested by setting `O_NOATIME`, which only the owner may do. Comparing uids
    /// would not work: a user namespace shows all unmapped owners under one uid, which may be the run's.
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

    /// Waits until no program has the file open for writing, and takes a read lease if leases are available. The lease
    /// blocks the next program that opens the file for writing.
    pub(crate) fn exclude_writers(&self, retries: &Retries<'_>) -> io::Result<LeaseStatus> {
        loop {
            match self.lease(Lease::Read) {
                LeaseStatus::Busy => retries.pause(IS_OPEN)?,
                leased => return Ok(leased),
            }
        }
    }

    /// Whether a program has started to open the file for writing since [`Self::exclude_writers`] returned `leased`.
    pub(crate) fn has_waiting_writer(&self, leased: LeaseStatus) -> bool {
        leased == LeaseStatus::Yes && !lease::is_intact(self.file.as_fd(), Lease::Read)
    }

    pub(crate) fn release_lease(&self) {
        let _ = lease::set(self.file.as_fd(), Lease::None);
    }
}

/// Releases the lease and the lock explicitly. Closing the fd is not enough, since a fork of the worker may hold a copy
/// of it.
impl Drop for LockedFile {
    fn drop(&mut self) {
        self.release_lease();
        let _ = self.file.unlock();
    }
}
