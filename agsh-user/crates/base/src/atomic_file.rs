//! Replaces the broker's files atomically, so that a crash leaves either the old content or the new.

use std::fs::{DirBuilder, File};
use std::io::{self, Write as _};
use std::os::unix::fs::{DirBuilderExt as _, OpenOptionsExt as _};
use std::path::Path;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::error::{Context as _, Error, Result};

/// Replaces `path` with `bytes` without calling fsync. Use it for files that are needed only during a run, and so need
/// not survive a reboot.
pub fn store_unsynced(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    write(path, bytes, mode, false)
}

/// Writes a temporary file and renames it to `path`. The temporary name is fixed, so callers must not write the same
/// path concurrently.
fn write(path: &Path, bytes: &[u8], mode: u32, durable: bool) -> Result<()> {
    let temporary = path.with_extension("new");
    let result = write_and_rename(&temporary, path, bytes, mode, durable);
    if result.is_err() {
        let _ = std::fs::remove_file(&temporary);
    }
    result.context(format_args!("cannot write {}", path.display()))
}

fn write_and_rename(temporary: &Path, path: &Path, bytes: &[u8], mode: u32, durable: bool) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let mut file = File::options().write(true).create(true).truncate(true).mode(mode).open(temporary)?;
    file.write_all(bytes)?;
    if durable {
        file.sync_all()?;
    }
    drop(file);
    std::fs::rename(temporary, path)?;
    if durable {
        // The directory may have just been created, so its parent is synced too.
        for directory in directory.ancestors().take(2) {
            File::open(directory)?.sync_all()?;
        }
    }
    Ok(())
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    content: T,
}

/// Stores `content` as JSON together with the version of its format. The file has mode 0600, and is synced so that it
/// survives a power failure.
pub fn store(path: &Path, format: u32, content: &impl Serialize) -> Result<()> {
    write(path, &encode(path, format, content)?, 0o600, true)
}

/// Like [`store`], but after a power failure the file may have an earlier content.
pub fn store_without_sync(path: &Path, format: u32, content: &impl Serialize) -> Result<()> {
    write(path, &encode(path, format, content)?, 0o600, false)
}

fn encode(path: &Path, format: u32, content: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec_pretty(&Versioned { format, content }).context(format_args!("cannot encode {}", path.display()))
}

/// Reads a file that [`store`] wrote with the format `known`, or returns the default if there is no file. A damaged
/// file or another format is an error, and the file is left untouched.
pub fn load<T: DeserializeOwned + Default>(path: &Path, known: u32) -> Result<T> {
    let bytes = match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(T::default()),
        read => read.context(format_args!("cannot read {}", path.display()))?,
    };
    // The parser's error is not kept as the cause, because it could quote a secret from the file.
    let damaged =
        |error: serde_json::Error| Error::new(format!("{} is damaged, at line {}", path.display(), error.line()));
    let format = serde_json::from_slice::<Versioned<IgnoredAny>>(&bytes).map_err(damaged)?.format;
    if format != known {
        return Err(Error::new(format!(
            "{} has format {format}, and this agsh reads format {known}; upgrade agsh",
            path.display()
        )));
    }
    Ok(serde_json::from_slice::<Versioned<T>>(&bytes).map_err(damaged)?.content)
}
