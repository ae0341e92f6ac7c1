//! The old and new content of a file that is being rewritten.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read as _, Seek as _, SeekFrom};

/// The size limit for editing a file. An edit holds several copies of the file in memory.
pub(crate) const MAX_FILE_BYTES: usize = 4 << 20;

pub(crate) struct Content<'a> {
    /// The content that `new` was derived from. `None` if `new` replaces the file whatever it holds.
    pub old: Option<Vec<u8>>,
    pub new: Cow<'a, [u8]>,
}

impl Content<'_> {
    pub(crate) fn is_unchanged(&self) -> bool {
        self.old.as_deref() == Some(&self.new)
    }
}

/// Computes the new content from the file's current state. It is called again if the file changes concurrently.
pub(crate) type Change<'a, 'content> = &'a mut dyn FnMut(&File) -> io::Result<Content<'content>>;

/// Reads up to `limit` bytes, starting at `offset`.
pub(crate) fn read_from(mut file: &File, offset: usize, limit: usize) -> io::Result<Vec<u8>> {
    let size = usize::try_from(file.metadata()?.len()).unwrap_or(usize::MAX);
    let mut bytes = Vec::with_capacity(size.saturating_sub(offset).min(limit));
    file.seek(SeekFrom::Start(offset as u64))?;
    file.take(limit as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}
