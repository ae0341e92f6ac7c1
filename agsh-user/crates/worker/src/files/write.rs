//! Makes a file, or gives one all new content.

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
use crate::files::lock::{KEEPS_CHANGING, Locked, Retries};
use crate::files::make_dir::make_directory;
use crate::files::open::{MAX_LOCK_WAIT, real_path};
use crate::files::replace::{check_writable, rewrite};
use crate::files::staged::{Staged, cannot_be_staged};
use crate::files::target::{Target, Way, sync_directory};
use crate::files::{escapes, in_place};
use crate::limiter::JobLimiter;
use crate::state::Worker;

pub(crate) fn write(
    worker: &Worker,
    pace: &JobLimiter<'_>,
    path: &Path,
    content: &str,
    may_stage: bool,
) -> Result<FileWritten, Failure> {
    let gate = &worker.children.gate;
    let missing_directories = path.ancestors().skip(1).take_while(|above| !above.exists()).count();
    // A gate that judges makes the directories itself.
    if let Some(parent) = path.parent()
        && gate.is_open()
        && missing_directories > 0
    {
        make_directory(gate, parent)?;
    }
    let write = || {
        pace.afford(2 * content.len() as u64)?;
        match check_writable(&gate.writable(path)?) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            checked => checked?,
        }
        let real = real_path(path)?;
        let created = put(&Target::of(worker, &real, Rights::WRITE, may_stage)?, pace, content)?;
        for above in real.ancestors().skip(2).take(missing_directories) {
            sync_directory(worker, above)?;
        }
        Ok(FileWritten { created })
    };
    write().map_err(failure("write", path, Rights::WRITE))
}

/// Returns whether the file had to be made.
fn put(target: &Target<'_>, pace: &JobLimiter<'_>, content: &str) -> io::Result<bool> {
    let mut change = |file: &File| {
        if escapes::has_any(content)
            && let Ok(old) = read_from(file, 0, MAX_FILE_BYTES)
        {
            escapes::check_none_is_shown(&old, content).map_err(io::Error::other)?;
        }
        Ok(Content { old: None, new: content.as_bytes().into() })
    };
    let retries = Retries::within(pace, MAX_LOCK_WAIT);
    loop {
        match rewrite(target, pace, &mut change) {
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
    if target.way != Way::InPlace {
        match create_whole(target, content) {
            Err(error) if cannot_be_staged(&error) => {}
            created => return created,
        }
    }
    let file = File::options().write(true).create_new(true).open(&target.path)?;
    let locked = Locked::try_new(file).ok_or(Errno::EEXIST)?;
    in_place::write(target, &locked.file, content)
}

fn create_whole(target: &Target<'_>, content: &[u8]) -> io::Result<()> {
    let staged = Staged::new(target, 0o666)?;
    target.remove_stale_files();
    staged.file().write_all(content)?;
    sync(staged.file())?;
    staged.add()?;
    target.sync(staged.file())?;
    target.tell_watchers();
    Ok(())
}
