//! Runs one command for a verb, and collects its output.

use std::ffi::OsString;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read as _, Write as _, pipe};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use agsh_common::rights::Rights;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::children::Command;
use super::files::refused_at;
use super::messages::{Done, Exec, Failure, Finished};
use super::output::Output;
use super::{Worker, wait};
use crate::sys::spawn::Place;

/// The most that a pipe holds without privileges, and so the most that can be unread when a command ends.
const PIPE_MAX_BYTES: usize = 1 << 20;
const CHUNK_BYTES: usize = 16 << 10;

/// `line` closing means that the call was cancelled.
pub fn run(worker: &Worker, line: &UnixStream, job: &Exec) -> Done<Finished> {
    let mut origin = 0;
    let result = start(worker, job, &mut origin).and_then(|running| running.finish(line, job).map_err(failure));
    Done { origin, result }
}

fn failure(error: impl std::fmt::Display) -> Failure {
    Failure::new(format!("cannot run the command: {error}"))
}

struct Running {
    pid: Pid,
    stdin: Option<PipeWriter>,
    streams: [Stream; 2],
    exit: PipeReader,
}

struct Stream {
    /// `None` after its end.
    pipe: Option<PipeReader>,
    output: Output,
}

fn start(worker: &Worker, job: &Exec, origin: &mut u32) -> Result<Running, Failure> {
    let pipes = || io::Result::Ok([pipe()?, pipe()?, pipe()?, pipe()?]);
    let [(their_stdin, stdin), (stdout, their_stdout), (stderr, their_stderr), (exit, awaited)] =
        pipes().map_err(failure)?;
    for ours in [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()] {
        fcntl(ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map_err(failure)?;
    }
    let argv: Vec<_> = job.argv.iter().map(OsString::from).collect();
    let theirs = [their_stdin.as_fd(), their_stdout.as_fd(), their_stderr.as_fd()];
    let command = Command { argv: &argv, cwd: job.cwd.as_ref(), stdio: theirs, place: Place::Session };
    let pid = worker.children.start(&command, Some(awaited)).map_err(|failure| {
        let refused = failure.refused.and_then(|(pid, program)| {
            *origin = pid.map_or(0, |pid| pid.as_raw().cast_unsigned());
            refused_at(&program, Rights::EXEC)
        });
        Failure { refused, ..Failure::new(failure.message) }
    })?;
    *origin = pid.as_raw().cast_unsigned();
    let streams = [stdout, stderr].map(|pipe| Stream { pipe: Some(pipe), output: Output::new(job.max_output_bytes) });
    Ok(Running { pid, stdin: Some(stdin), streams, exit })
}

impl Stream {
    /// Reads what is there now, up to about `most` bytes.
    fn drain(&mut self, most: usize) {
        let mut chunk = [0; CHUNK_BYTES];
        for _ in 0..most / CHUNK_BYTES {
            match self.pipe.as_mut().map(|pipe| pipe.read(&mut chunk)) {
                Some(Ok(len @ 1..)) => self.output.push(&chunk[..len]),
                Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => return,
                _ => return self.pipe = None,
            }
        }
    }

    /// A process that the command left running may go on writing, and must not get SIGPIPE for it.
    fn close(self) -> String {
        if let Some(mut pipe) = self.pipe.filter(|pipe| fcntl(pipe, FcntlArg::F_SETFL(OFlag::empty())).is_ok()) {
            let _ = std::thread::Builder::new().spawn(move || io::copy(&mut pipe, &mut io::sink()));
        }
        self.output.into_text()
    }
}

impl Running {
    fn finish(mut self, line: &UnixStream, job: &Exec) -> crate::error::Result<Finished> {
        let deadline = Instant::now().checked_add(Duration::from_millis(job.timeout_millis));
        let mut input = job.stdin.as_bytes();
        let timed_out = loop {
            self.feed(&mut input);
            let readable = self.streams.iter().filter_map(|stream| stream.pipe.as_ref().map(AsFd::as_fd));
            let readable = [self.exit.as_fd(), line.as_fd()].into_iter().chain(readable);
            let mut fds: Vec<_> = readable.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            fds.extend(self.stdin.as_ref().map(|stdin| PollFd::new(stdin.as_fd(), PollFlags::POLLOUT)));
            let in_time = wait(&mut fds, deadline)?;
            if fds[0].any() == Some(true) {
                break false;
            }
            if !in_time || fds[1].any() == Some(true) {
                let _ = killpg(self.pid, Signal::SIGKILL);
                break true;
            }
            self.streams.iter_mut().for_each(|stream| stream.drain(CHUNK_BYTES));
        };
        let mut exit_code = [u8::MAX];
        let _ = self.exit.read_exact(&mut exit_code);
        self.streams.iter_mut().for_each(|stream| stream.drain(PIPE_MAX_BYTES + CHUNK_BYTES));
        let truncated = self.streams.iter().any(|stream| stream.output.is_truncated());
        let [stdout, stderr] = self.streams.map(Stream::close);
        Ok(Finished { exit_code: exit_code[0].into(), stdout, stderr, truncated, timed_out })
    }

    fn feed(&mut self, input: &mut &[u8]) {
        match self.stdin.as_mut().map(|stdin| stdin.write(input)) {
            Some(Ok(len)) if len < input.len() => *input = &input[len..],
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
            _ => self.stdin = None,
        }
    }
}
