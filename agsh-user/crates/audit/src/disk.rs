//! The disk that the log is on: how much room it has, and the reserve that is kept for when it has none.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Path, PathBuf};

use nix::fcntl::posix_fallocate;
use nix::sys::statvfs::statvfs;

/// Enough for a step of retention, and for the ends of thousands of calls and runs.
const RESERVE_BYTES: u64 = 8 << 20;
/// On a small disk the reserve is this fraction of it.
const RESERVE_FRACTION: u64 = 16;
/// The reserve is allocated in pieces, so that a part of it can be had.
const CHUNK_BYTES: u64 = 256 << 10;
/// A disk is low with less than a tenth free, unless that is more than this.
const LOW_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy)]
pub struct Space {
    /// What the broker's user may still take.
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

    /// Well above [`Self::is_low`], so that a disk which hovers there is not warned of again and again.
    pub fn is_ample(self) -> bool {
        self.free_bytes >= self.low_bytes() / 2 * 3
    }
}

/// A file beside the log that only takes up room, and is emptied when the disk is full.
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

    /// Takes as much of the reserve as there is room for. It is an error if that is not all.
    pub(crate) fn fill(&self) -> io::Result<()> {
        let file = File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(&self.path)?;
        let mut held = file.metadata()?.len();
        while held < self.bytes {
            posix_fallocate(&file, held.cast_signed(), CHUNK_BYTES.cast_signed())?;
            held += CHUNK_BYTES;
        }
        Ok(())
    }

    /// Takes all of the reserve if that leaves room to work in, and otherwise none.
    pub(crate) fn refill(&self) -> bool {
        let directory = self.path.parent().unwrap_or(&self.path);
        if Space::around(directory).is_ok_and(|space| space.free_bytes < self.bytes + self.bytes / 4) {
            return false;
        }
        self.fill().inspect_err(|_| self.release()).is_ok()
    }

    pub(crate) fn release(&self) {
        // If there is no such file, there is nothing to release.
        let _ = File::options().write(true).truncate(true).open(&self.path);
    }
}
