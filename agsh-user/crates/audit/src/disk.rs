//! Measures free space on the log's disk, and keeps a reserve for when the disk fills up.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Path, PathBuf};

use nix::fcntl::posix_fallocate;
use nix::sys::statvfs::statvfs;

/// The size of the reserve. It is enough for one pruning, and for the end events of thousands of calls and runs.
const RESERVE_BYTES: u64 = 8 << 20;
/// On a small disk, the reserve is the disk's size divided by this.
const RESERVE_FRACTION: u64 = 16;
/// The reserve is allocated in chunks of this size, so that a nearly full disk still gets a partial reserve.
const CHUNK_BYTES: u64 = 256 << 10;
/// A disk is low on space if less than a tenth of it is free, and also less than this.
const LOW_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy)]
pub struct Space {
    /// The bytes available to the broker's unprivileged user.
    pub free_bytes: u64,
    pub total_bytes: u64,
}

impl Space {
    pub(super) fn around(log: &Path) -> io::Result<Self> {
        let disk = statvfs(log)?;
        Ok(Self {
            free_bytes: disk.blocks_available().saturating_mul(disk.fragment_size()),
            total_bytes: disk.blocks().saturating_mul(disk.fragment_size()),
        })
    }

    fn low_bytes(self) -> u64 {
        LOW_BYTES.min(self.total_bytes / 10)
    }

    pub fn is_low(self) -> bool {
        self.free_bytes < self.low_bytes()
    }

    /// Whether free space is well above the threshold of [`Self::is_low`]. The hysteresis prevents repeated warnings
    /// about a disk that hovers near the threshold.
    pub fn is_ample(self) -> bool {
        self.free_bytes >= self.low_bytes() / 2 * 3
    }
}

/// A ballast file next to the log. It is truncated to free space when the disk is full.
pub(crate) struct Reserve {
    path: PathBuf,
    bytes: u64,
}

impl Reserve {
    pub(crate) fn beside(log: &Path) -> Self {
        let total = log.parent().and_then(|directory| Space::around(directory).ok()).map_or(0, |it| it.total_bytes);
        Self { path: log.with_extension("reserve"), bytes: RESERVE_BYTES.min(total / RESERVE_FRACTION) }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Allocates as much of the reserve as fits, and fails if that is not all of it.
    pub(crate) fn fill(&self) -> io::Result<()> {
        let file = File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(&self.path)?;
        let mut held = file.metadata()?.len();
        while held < self.bytes {
            posix_fallocate(&file, held.cast_signed(), CHUNK_BYTES.cast_signed())?;
            held += CHUNK_BYTES;
        }
        Ok(())
    }

    /// Allocates the whole reserve if that still leaves some space free, and otherwise nothing. Returns whether it did.
    pub(crate) fn refill(&self) -> bool {
        let directory = self.path.parent().unwrap_or(&self.path);
        if Space::around(directory).is_ok_and(|space| space.free_bytes < self.bytes + self.bytes / 4) {
            return false;
        }
        let is_filled = self.fill().is_ok();
        if !is_filled {
            self.release();
        }
        is_filled
    }

    pub(crate) fn release(&self) {
        // If there is no such file, there is nothing to release.
        let _ = File::options().write(true).truncate(true).open(&self.path);
    }
}
