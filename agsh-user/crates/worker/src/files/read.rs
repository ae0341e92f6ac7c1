//! Reads part of a file, or reports its metadata.

use std::fs;
use std::io::{self, BufRead as _, BufReader, Cursor, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt as _;
use std::path::Path;

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_jobs::binary::{self, Binary};
use agsh_jobs::details::{FileMetadata, FileRead, ReadRange};
use agsh_jobs::job::Failure;
use base64::prelude::{BASE64_STANDARD, Engine as _};

use crate::files::failure::failure;
use crate::files::list::{entries, kind_of};
use crate::files::open::open_to_read;
use crate::limiter::JobLimiter;
use crate::path_check::PathCheck;

/// Larger files are not hashed. Hashing this much takes about a second.
const MAX_HASHED_BYTES: u64 = 256 << 20;
const CHUNK_BYTES: usize = 64 << 10;
/// The initial capacity of a read buffer. Most source files fit in it.
const INITIAL_BUFFER_BYTES: usize = 8 << 10;

trait Source: Read + Seek {}
impl<T: Read + Seek> Source for T {}

/// Opens a file, and returns it with its size. Files in `/proc` and `/sys` report a wrong size, so a file that claims
/// to be small is read into memory to find its real size.
fn open(path_check: &PathCheck, path: &Path) -> io::Result<(Box<dyn Source>, u64)> {
    const SMALL_BYTES: u64 = 1 << 20;
    let (mut file, size) = open_to_read(path_check, path)?;
    let Some(size) = usize::try_from(size).ok().filter(|&size| size <= CHUNK_BYTES) else {
        return Ok((Box::new(file), size));
    };
    let mut whole = Vec::with_capacity(size + 1);
    if (&mut file).take(SMALL_BYTES).read_to_end(&mut whole)? as u64 == SMALL_BYTES {
        return Ok((Box::new(file), SMALL_BYTES));
    }
    let size = whole.len() as u64;
    Ok((Box::new(Cursor::new(whole)), size))
}

fn read_at(source: &mut dyn Source, offset: u64, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(INITIAL_BUFFER_BYTES);
    source.seek(SeekFrom::Start(offset))?;
    source.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn describe(source: &mut dyn Source, size: u64, limiter: &JobLimiter<'_>) -> io::Result<Binary> {
    let media_type = binary::media_type(&read_at(source, 0, binary::SIGNATURE_BYTES as u64)?).into();
    source.rewind()?;
    let sha256 = if size <= MAX_HASHED_BYTES { Some(binary::sha256(limiter.reader(source.take(size)))?) } else { None };
    Ok(Binary { media_type, sha256 })
}

/// Returns the offset of the line that starts `count` lines after `offset`.
fn skip_lines(source: &mut dyn Source, mut offset: u64, count: u64, limiter: &JobLimiter<'_>) -> io::Result<u64> {
    source.seek(SeekFrom::Start(offset))?;
    let mut lines = BufReader::with_capacity(CHUNK_BYTES, limiter.reader(source));
    for _ in 0..count {
        match lines.skip_until(b'\n')? {
            0 => break,
            len => offset += len as u64,
        }
    }
    Ok(offset)
}

/// Returns the number of the line that contains `offset`.
fn line_at(source: &mut dyn Source, offset: u64, limiter: &JobLimiter<'_>) -> io::Result<u64> {
    let mut line = 1;
    for start in (0..offset).step_by(CHUNK_BYTES) {
        limiter.check()?;
        let chunk = read_at(source, start, (offset - start).min(CHUNK_BYTES as u64))?;
        line += memchr::memchr_iter(b'\n', &chunk).count() as u64;
    }
    Ok(line)
}

/// Returns the offset at which the last `count` lines start.
fn last_lines(source: &mut dyn Source, size: u64, mut count: u64, limiter: &JobLimiter<'_>) -> io::Result<u64> {
    // A trailing newline does not start another line.
    let mut end = size.saturating_sub(1);
    while end > 0 {
        limiter.check()?;
        let start = end.saturating_sub(CHUNK_BYTES as u64);
        let chunk = read_at(source, start, end - start)?;
        for at in memchr::memrchr_iter(b'\n', &chunk) {
            count -= 1;
            if count == 0 {
                return Ok(start + at as u64 + 1);
            }
        }
        end = start;
    }
    Ok(0)
}

/// Returns how many bytes at `offset` continue a UTF-8 character that starts before `offset`.
fn rest_of_character(source: &mut dyn Source, offset: u64) -> io::Result<usize> {
    let start = offset.saturating_sub(3);
    let around = read_at(source, start, 6)?;
    let before = usize::try_from(offset - start).unwrap_or_default();
    for lead in 0..before.min(around.len()) {
        let character = around[lead..].utf8_chunks().next().and_then(|chunk| chunk.valid().chars().next());
        let end = lead + character.map_or(0, char::len_utf8);
        if end > before {
            return Ok(end - before);
        }
    }
    Ok(0)
}

pub(crate) fn read(
    path_check: &PathCheck,
    limiter: &JobLimiter<'_>,
    path: &Path,
    part: &ReadRange,
) -> Result<FileRead, Failure> {
    let read = || {
        let (mut source, size) = open(path_check, path)?;
        let source = source.as_mut();
        if part.offset > size {
            return Err(io::Error::other(format!("the offset {} lies past its end, at {size}", part.offset)));
        }
        let mut start = match part.line {
            ..0 => last_lines(source, size, part.line.unsigned_abs(), limiter)?,
            line => skip_lines(source, part.offset, line.unsigned_abs().saturating_sub(1), limiter)?,
        };
        limiter.check_memory(2 * size.saturating_sub(start).min(part.max_bytes))?;
        let bytes = read_at(source, start, part.max_bytes + 1)?;
        let mut window = &bytes[..];
        if !part.base64 && start > 0 {
            let rest = rest_of_character(source, start)?.min(window.len());
            window = &window[rest..];
            start += rest as u64;
        }
        let limit = usize::try_from(part.max_bytes).unwrap_or(usize::MAX);
        let wanted = part.lines.map_or(usize::MAX, |count| {
            let lines = window.split_inclusive(|&byte| byte == b'\n').take(count);
            lines.map(<[u8]>::len).sum()
        });
        let truncated = bytes.len() > limit && wanted >= window.len();
        window = &window[..wanted.min(window.len() - usize::from(truncated))];

        let (content, len) = if part.base64 {
            (BASE64_STANDARD.encode(window), window.len())
        } else if binary::is_binary(window) || binary::is_binary(&bytes[..bytes.len().min(binary::SIGNATURE_BYTES)]) {
            return Ok(FileRead { binary: Some(describe(source, size, limiter)?), size, ..FileRead::default() });
        } else {
            // If the size limit cuts a character in two, that character is left for the next read.
            let cut_bytes = match window.utf8_chunks().last() {
                Some(last) if truncated => last.invalid().len(),
                _ => 0,
            };
            let len = window.len() - cut_bytes;
            (text::from_bytes(&window[..len]), len)
        };
        limiter.check_memory((bytes.len() + content.len()) as u64)?;
        let binary = if part.base64 { Some(describe(source, size, limiter)?) } else { None };
        let end = start + len as u64;
        let next_offset = (truncated || end < size).then_some(end);
        let first_line = if part.count_lines { Some(line_at(source, start, limiter)?) } else { None };
        Ok(FileRead { content, binary, size, truncated, next_offset, first_line })
    };
    read().map_err(failure("read", path, Rights::READ))
}

/// Returns the metadata of `path`. A final symlink is described itself, and not followed.
pub(crate) fn metadata(path_check: &PathCheck, limiter: &JobLimiter<'_>, path: &Path) -> Result<FileMetadata, Failure> {
    let inspect = || {
        let is_link = path.is_symlink();
        let pinned = if is_link {
            path_check.check_entry(path, Rights::READ)
        } else {
            path_check.check_existing(path, Rights::READ)
        }?;
        let metadata = if is_link { pinned.path.symlink_metadata() } else { pinned.path.metadata() }?;
        // No hook checks `stat`, so the right to read is tested by listing the directory or reading the file.
        if metadata.is_dir() {
            entries(path_check, path, 0)?;
        }
        let content = if metadata.is_file() {
            let (mut source, size) = open(path_check, path)?;
            Some(describe(source.as_mut(), size, limiter)?)
        } else {
            None
        };
        let link = if is_link { Some(text::from_path(fs::read_link(&pinned.path)?)) } else { None };
        Ok(FileMetadata {
            kind: kind_of(metadata.file_type()),
            size: metadata.len(),
            mode: metadata.mode() & 0o7777,
            modified_unix_seconds: metadata.mtime(),
            created_unix_seconds: metadata
                .created()
                .ok()
                .and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok()?.as_secs().try_into().ok()),
            link,
            content,
        })
    };
    inspect().map_err(failure("look at", path, Rights::READ))
}
