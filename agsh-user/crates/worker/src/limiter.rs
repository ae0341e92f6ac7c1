//! Aborts a job that runs on one of the worker's threads once its call is cancelled or exceeds a per-call limit.

use std::io::{self, Read};
use std::os::fd::AsFd as _;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use agsh_base::text;
use agsh_jobs::job::Reply;
use agsh_policy::Limits;
use agsh_sys::wire;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::time::{ClockId, clock_gettime};

pub(crate) struct JobLimiter<'a> {
    /// The socket on which the job arrived.
    pub broker: &'a UnixStream,
    limits: &'a Limits,
    /// The thread's CPU time when the job began.
    cpu_time_at_start: Duration,
    is_interruptible: bool,
}

fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default()
}

pub(crate) fn out_of_cpu_time(seconds: u64) -> String {
    format!("the call hit limits.call_cpu_time ({seconds} s)")
}

pub(crate) fn out_of_memory(bytes: u64) -> String {
    format!("the call hit limits.call_memory ({} MiB)", bytes >> 20)
}

impl<'a> JobLimiter<'a> {
    pub(crate) fn new(broker: &'a UnixStream, limits: &'a Limits) -> Self {
        Self { broker, limits, cpu_time_at_start: thread_cpu_time(), is_interruptible: true }
    }

    /// Returns a limiter whose [`Self::check`] never fails, for cleanup that must finish even after an abort.
    pub(crate) fn uninterruptible(&self) -> Self {
        Self { is_interruptible: false, ..*self }
    }

    /// Whether the broker has closed the socket. The broker sends nothing during a job, so a readable socket means EOF.
    pub(crate) fn is_cancelled(&self) -> bool {
        poll(&mut [PollFd::new(self.broker.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }

    /// Fails if the call is cancelled or has used up `limits.call_cpu_time`.
    pub(crate) fn check(&self) -> io::Result<()> {
        if !self.is_interruptible {
            return Ok(());
        }
        if let Some(limit) = self.limits.call_cpu_time_secs
            && thread_cpu_time().saturating_sub(self.cpu_time_at_start).as_secs() >= limit
        {
            return Err(io::Error::other(out_of_cpu_time(limit)));
        }
        if self.is_cancelled() {
            return Err(io::Error::other("the call was cancelled"));
        }
        Ok(())
    }

    /// Fails if holding `bytes` in memory would exceed `limits.call_memory`.
    pub(crate) fn check_memory(&self, bytes: u64) -> io::Result<()> {
        match self.limits.call_memory {
            Some(limit) if bytes > limit => Err(io::Error::other(out_of_memory(limit))),
            _ => Ok(()),
        }
    }

    /// Wraps `data` in a reader that calls [`Self::check`] before each read.
    pub(crate) fn reader(&self, data: impl Read) -> impl Read {
        LimitedReader(self, data)
    }

    /// Sends the last line of a program's `output` to the broker, which forwards it to the client as progress.
    pub(crate) fn send_progress(&self, output: &[u8]) {
        const MAX_BYTES: usize = 200;
        let output = output.trim_ascii_end();
        let last = output.rsplit(|byte| matches!(byte, b'\n' | b'\r')).next().unwrap_or_default();
        let progress = text::printable(&text::from_bytes(&last[..last.len().min(MAX_BYTES)]));
        if !progress.is_empty() {
            let _ = wire::send(self.broker, &Reply::<()>::Progress(progress));
        }
    }
}

struct LimitedReader<'a, R>(&'a JobLimiter<'a>, R);

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.check()?;
        self.1.read(buffer)
    }
}
