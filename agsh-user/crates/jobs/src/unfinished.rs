//! Completes or cleans up file writes that are interrupted because the worker is killed.
//!
//! No system call atomically replaces a file with an unnamed one, or atomically overwrites a file. So the worker
//! announces each such step to the run's caller, which runs as the same user outside the run. The caller acts only on
//! fds that the worker opened, and resolves no paths.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read as _, Write as _};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt as _;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use agsh_base::sync::lock;
use agsh_sys::wire;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::{UnlinkatFlags, unlinkat};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::details::is_temporary_name;

/// How long either side waits for the other to finish a step.
const STEP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub enum Step {
    /// This name is about to be created. The message carries the fd of its directory.
    TemporaryName(String),
    /// A file is about to be overwritten with this content. The message carries the file's fd, and the file's lock and
    /// lease last as long as any copy of that fd.
    Overwrite(ByteBuf),
}

#[derive(Serialize, Deserialize)]
enum Message {
    Began(u64, Step),
    /// The step has ended. The caller acknowledges the end of an overwrite with one byte after closing its fd, since a
    /// file cannot be executed while it is open for writing.
    Ended(u64),
}

#[derive(Default)]
struct Counts {
    begun: u64,
    open: usize,
    is_closed: bool,
}

/// The worker's end, which announces steps to the caller.
pub struct StepAnnouncer {
    socket: Mutex<UnixStream>,
    counts: Mutex<Counts>,
    ended: Condvar,
}

/// A step in progress. Dropping it tells the caller that the step has ended.
pub struct AnnouncedStep<'a> {
    steps: &'a StepAnnouncer,
    number: u64,
    needs_ack: bool,
}

/// When dropped, refuses new steps and waits a limited time for those in progress to end.
pub struct CloseOnDrop<'a>(pub &'a StepAnnouncer);

impl StepAnnouncer {
    /// Also returns the other end of the socket, for the caller's [`WriteFinisher`].
    pub fn new() -> io::Result<(Self, UnixStream)> {
        let (socket, caller_socket) = UnixStream::pair()?;
        socket.set_read_timeout(Some(STEP_TIMEOUT))?;
        Ok((Self { socket: Mutex::new(socket), counts: Mutex::default(), ended: Condvar::new() }, caller_socket))
    }

    pub fn announce(&self, step: Step, subject: BorrowedFd<'_>) -> io::Result<AnnouncedStep<'_>> {
        let mut counts = lock(&self.counts);
        if counts.is_closed {
            return Err(io::Error::other("the run is ending"));
        }
        counts.begun += 1;
        counts.open += 1;
        let number = counts.begun;
        drop(counts);
        let needs_ack = matches!(step, Step::Overwrite(_));
        // A failed send is ignored. If the caller is gone, the run is about to end, and it waits for this step first.
        let _ = wire::send_with(&lock(&self.socket), &Message::Began(number, step), &[subject]);
        Ok(AnnouncedStep { steps: self, number, needs_ack })
    }
}

impl Drop for AnnouncedStep<'_> {
    fn drop(&mut self) {
        let mut socket = lock(&self.steps.socket);
        if wire::send(&socket, &Message::Ended(self.number)).is_ok() && self.needs_ack {
            let _ = socket.read_exact(&mut [0]);
        }
        drop(socket);
        lock(&self.steps.counts).open -= 1;
        self.steps.ended.notify_all();
    }
}

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        let mut counts = lock(&self.0.counts);
        counts.is_closed = true;
        let _woken = self.0.ended.wait_timeout_while(counts, STEP_TIMEOUT, |counts| counts.open > 0);
    }
}

/// The caller's end: a thread that completes the unfinished steps as soon as the worker exits.
pub struct WriteFinisher(Mutex<Receiver<()>>);

impl WriteFinisher {
    pub fn start(socket: OwnedFd) -> io::Result<Self> {
        let (done, finished) = channel();
        // The new thread inherits this mask. It must not receive the signals that the caller forwards to the run.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let thread = std::thread::Builder::new().spawn(move || {
            finish_interrupted_steps(&socket.into());
            drop(done);
        });
        mask.thread_set_mask()?;
        thread.map(|_| Self(Mutex::new(finished)))
    }

    /// Waits for the thread to finish. Call this after the run has ended.
    pub fn wait(&self) {
        let _ = lock(&self.0).recv_timeout(STEP_TIMEOUT);
    }
}

fn finish_interrupted_steps(mut socket: &UnixStream) {
    let mut open = HashMap::new();
    loop {
        let (message, mut fds) = match wire::receive_with(socket) {
            Ok(received) => received,
            Err(error) if [ErrorKind::UnexpectedEof, ErrorKind::ConnectionReset].contains(&error.kind()) => break,
            // The worker is still running, and will complete its steps itself.
            Err(_) => return,
        };
        match message {
            Message::Began(number, step) => {
                open.insert(number, (step, fds.pop()));
            }
            Message::Ended(number) => {
                if let Some((Step::Overwrite(_), file)) = open.remove(&number) {
                    drop(file);
                    let _ = socket.write_all(&[0]);
                }
            }
        }
    }
    for step in open.into_values() {
        match step {
            (Step::TemporaryName(name), Some(directory)) if is_temporary_name(name.as_bytes()) => {
                let _ = unlinkat(directory, name.as_str(), UnlinkatFlags::NoRemoveDir);
            }
            (Step::Overwrite(content), Some(file)) => {
                let _ = overwrite(&File::from(file), &content);
            }
            _ => {}
        }
    }
}

/// Replaces the content of `file` in place, and fsyncs it.
pub fn overwrite(file: &File, content: &[u8]) -> io::Result<()> {
    // Space is reserved first, so that a full disk leaves the old content intact.
    let len = content.len().try_into().map_err(io::Error::other)?;
    if let Err(errno @ (Errno::ENOSPC | Errno::EDQUOT)) = fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, len) {
        return Err(errno.into());
    }
    let size = file.metadata()?.len();
    file.write_all_at(content, 0)?;
    if size > content.len() as u64 {
        file.set_len(content.len() as u64)?;
    }
    sync(file)
}

/// Fsyncs `file`, and ignores the errors by which a file system says that it does not support fsync.
pub fn sync(file: &File) -> io::Result<()> {
    match nix::unistd::fsync(file) {
        Ok(()) | Err(Errno::EINVAL | Errno::EOPNOTSUPP) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::fd::AsFd as _;

    use super::*;

    #[test]
    fn the_caller_finishes_only_interrupted_steps() {
        let top = tempfile::tempdir().unwrap();
        let names = [".agsh-000000000000000a", ".agsh-000000000000000b", "plain", "cut", "whole"];
        for name in names {
            fs::write(top.path().join(name), "old text").unwrap();
        }
        let directory = File::open(top.path()).unwrap();
        let file = |name| File::options().write(true).open(top.path().join(name)).unwrap();
        let new = || Step::Overwrite(ByteBuf::from("new"));
        let (steps, socket) = StepAnnouncer::new().unwrap();
        let finisher = WriteFinisher::start(socket.into()).unwrap();

        std::mem::forget(steps.announce(Step::TemporaryName(names[0].into()), directory.as_fd()));
        drop(steps.announce(Step::TemporaryName(names[1].into()), directory.as_fd()));
        std::mem::forget(steps.announce(Step::TemporaryName(names[2].into()), directory.as_fd()));
        std::mem::forget(steps.announce(new(), file("cut").as_fd()));
        drop(steps.announce(new(), file("whole").as_fd()));
        drop(steps);
        finisher.wait();

        let contents = names.map(|name| fs::read_to_string(top.path().join(name)).unwrap_or("gone".into()));
        assert_eq!(contents, ["gone", "old text", "old text", "new", "old text"]);
    }
}
