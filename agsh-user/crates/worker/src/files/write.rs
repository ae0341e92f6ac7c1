//! Creates a file, or replaces all of its content.

use std::fs::File;
use std::io::{self, ErrorKind, Write as _};
use std::path::Path;

use agsh_common::rights::Rights;
use agsh_jobs::details::FileWritten;
use agsh_jobs::job::Failure;
use agsh_jobs::unfinished::sync;
use nix::errno::Errno;

use crate::files::content::{Content, MAX_FILE_BYTES, read_from};
use crate::files::failure::failure;
use crate::files::lock::{KEEPS_CHANGING, LockedFile, Retries};
use crate::files::make_dir::make_directory;
use crate::files::open::{LOCK_TIMEOUT, real_path};
use crate::files::replace::{check_writable, rewrite};
use crate::files::staged::{StagedFile, cannot_be_staged};
use crate::files::target::{Target, WriteMethod, sync_directory};
use crate::files::{escapes, in_place};
use crate::limiter::JobLimiter;
use crate::state::Worker;

pub(crate) fn write(
    worker: &Worker,
    limiter: &JobLimiter<'_>,
    path: &Path,
    content: &str,
    may_stage: bool,
) -> Result<FileWritten, Failure> {
    let path_check = &worker.children.path_check;
    let missing_directories = path.ancestors().skip(1).take_while(|above| !above.exists()).count();
    // If the path check is enabled, `check_writable_path` creates the directories itself.
    if let Some(parent) = path.parent()
        && path_check.is_disabled()
        && missing_directories > 0
    {
        make_directory(path_check, parent)?;
    }
    let write = || {
        limiter.check_memory(2 * content.len() as u64)?;
        match check_writable(&path_check.check_writable_path(path)?) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            checked => checked?,
        }
        let real = real_path(path)?;
        let created = rewrite_or_create(&Target::of(worker, &real, Rights::WRITE, may_stage)?, limiter, content)?;
        for above in real.ancestors().skip(2).take(missing_directories) {
            sync_directory(worker, above)?;
        }
        Ok(FileWritten { created })
    };
    write().map_err(failure("write", path, Rights::WRITE))
}

/// Rewrites the target, or creates it if it does not exist. Returns whether it was created.
fn rewrite_or_create(target: &Target<'_>, limiter: &JobLimiter<'_>, content: &str) -> io::Result<bool> {
    let mut change = |file: &File| {
        if escapes::has_any(content)
            && let Ok(old) = read_from(file, 0, MAX_FILE_BYTES)
        {
            escapes::check_no_escaped_bytes(&old, content).map_err(io::Error::other)?;
        }
        Ok(Content { old: None, new: content.as_bytes().into() })
    };
    let retries = Retries::within(limiter, LOCK_TIMEOUT);
    loop {
        match rewrite(target, limiter, &mut change) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            rewritten => return rewritten.map(|()| false),
        }
        match create(target, content.as_bytes()) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => retries.pause(KEEPS_CHANGING)?,
            created => return created.map(|()| true),
        }
    }
}

fn create(target: &Target<'_>, content: &[u8]) -> io::Result<()> {
    if target.method != WriteMethod::InPlace {
        match create_staged(target, content) {
            Err(error) if cannot_be_staged(&error) => {}
            created => return created,
        }
    }
    let file = File::options().write(true).create_new(true).open(&target.path)?;
    let locked = LockedFile::try_new(file).ok_or(Errno::EEXIST)?;
    in_place::write(target, &locked.file, content)
}

fn create_staged(target: &Target<'_>, content: &[u8]) -> io::Result<()> {
    let staged = StagedFile::new(target, 0o666)?;
    target.remove_stale_files();
    staged.file().write_all(content)?;
    sync(staged.file())?;
    staged.add()?;
    target.sync(staged.file())?;
    target.notify_watchers();
    Ok(())
}
