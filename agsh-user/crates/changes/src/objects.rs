//! The contents of files, each stored once under its hash.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek as _, Write as _};
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use agsh_base::hash::{Sha256, sha256};
use anyhow::{Context as _, ensure};

use crate::state::{Content, Digest};

/// A file up to this size is read once, into memory. A larger one is copied by the kernel, which shares its blocks with
/// the original where the file system has reflinks.
const SMALL_BYTES: u64 = 16 << 10;
const CHUNK_BYTES: usize = 64 << 10;

pub(crate) struct Objects {
    pub directory: PathBuf,
    /// The bytes that this process has added and not yet reported to the pruner.
    pub added: AtomicU64,
}

/// Hashes all that `reader` gives.
pub(crate) fn hash(mut reader: impl Read) -> io::Result<Content> {
    let mut hash = Sha256::default();
    let mut size = 0;
    let mut chunk = vec![0; CHUNK_BYTES];
    loop {
        let len = reader.read(&mut chunk)?;
        if len == 0 {
            return Ok(Content { digest: Digest(hash.finish()), size });
        }
        hash.update(&chunk[..len]);
        size += len as u64;
    }
}

impl Objects {
    pub(crate) fn path(&self, digest: Digest) -> PathBuf {
        let name = digest.to_string();
        self.directory.join(&name[..2]).join(&name[2..])
    }

    /// The size is checked, because a power cut can leave a new file empty.
    pub(crate) fn has(&self, content: Content) -> bool {
        fs::metadata(self.path(content.digest)).is_ok_and(|found| found.len() == content.size)
    }

    /// Stores the first `size` bytes of `file`. If the file is changing, the result describes what was stored.
    pub(crate) fn put(&self, mut file: &File, size: u64) -> io::Result<Content> {
        if size <= SMALL_BYTES {
            let mut bytes = Vec::with_capacity(usize::try_from(size).unwrap_or_default());
            file.take(size).read_to_end(&mut bytes)?;
            let content = Content { digest: Digest(sha256(&[&bytes])), size: bytes.len() as u64 };
            return if self.has(content) {
                Ok(content)
            } else {
                self.add(|copy| copy.write_all(&bytes).map(|()| content))
            };
        }
        let content = hash(file.take(size))?;
        if self.has(content) {
            return Ok(content);
        }
        file.rewind()?;
        self.add(|copy| {
            io::copy(&mut file.take(size), copy)?;
            copy.rewind()?;
            hash(copy)
        })
    }

    /// Has `write` fill a temporary file, and then names that file by its content.
    fn add(&self, write: impl FnOnce(&mut File) -> io::Result<Content>) -> io::Result<Content> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let unique = COUNT.fetch_add(1, Ordering::Relaxed);
        let temporary = self.directory.join(format!("new-{}-{unique}", agsh_sys::clock::now_unix_nano()));
        let mut file = File::options().read(true).write(true).create_new(true).mode(0o400).open(&temporary)?;
        let added = write(&mut file).and_then(|content| {
            let path = self.path(content.digest);
            if let Err(error) = fs::rename(&temporary, &path) {
                let subdirectory = path.parent().filter(|_| error.kind() == ErrorKind::NotFound).ok_or(error)?;
                fs::create_dir_all(subdirectory)?;
                fs::rename(&temporary, &path)?;
            }
            self.added.fetch_add(content.size, Ordering::Relaxed);
            Ok(content)
        });
        if added.is_err() {
            let _ = fs::remove_file(&temporary);
        }
        added
    }

    /// Opens an object, after checking it against its hash.
    pub(crate) fn open(&self, content: Content) -> anyhow::Result<File> {
        let path = self.path(content.digest);
        let failure = || format!("cannot read the store's copy, {}", path.display());
        let mut file = File::open(&path).with_context(failure)?;
        ensure!(hash(&file).with_context(failure)? == content, "the store's copy, {}, is damaged", path.display());
        file.rewind()?;
        Ok(file)
    }

    pub(crate) fn read(&self, content: Content) -> anyhow::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(content)?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}
