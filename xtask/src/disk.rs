//! The images of a guest's disks.

use std::fs::File;
use std::path::Path;

use anyhow::Result;

use crate::process::{Run as _, command};

/// A disk is sparse, so it costs only what is written. It has room for several file system images.
const DISK_BYTES: u64 = 8 << 30;

pub fn make_ext4(files: &Path, disk: &Path) -> Result<()> {
    File::create(disk)?.set_len(DISK_BYTES)?;
    // A new sparse file is all zeros, so neither mkfs nor the guest has to clear anything.
    command("mkfs.ext4").args(["-q", "-E", "assume_storage_prezeroed=1", "-d"]).arg(files).arg(disk).run()
}
