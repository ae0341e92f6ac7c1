//! A command and all its descendants, under a subreaper process. Tracks their pipes, exit status and resource usage.

use std::ffi::OsString;
use std::io::{ErrorKind, PipeReader, PipeWriter, Read as _, Write as _, pipe};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agsh_base::sync::lock;
use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_jobs::details::Program;
use agsh_jobs::job::Failure;
use agsh_sys::spawn::Place;
use agsh_sys::subreaper::Exit;
use agsh_sys::usage::{self, DescendantMeter};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags};
use nix::sys::signal::Signal;

use crate::children::Command;
use crate::files::failure::{first_missing, refused_at};
use crate::limiter;
use crate::poll::poll_until;
use crate::state::Worker;

/// The largest capacity that an unprivileged process can give a pipe. It bounds the unread output when a command exits.
const PIPE_MAX_BYTES: usize = 1 << 20;
const CHUNK_BYTES: usize = 16 << 10;
/// How often a tree's memory and CPU time are sampled, if the manifest limits them. The interval grows when sampling is
/// slow, so that the worker uses at most a tenth of a CPU for it.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);
/// How long to wait for killed processes to exit. A process that is stuck in the kernel is left to exit later.
pub(crate) const KILL_TIMEOUT: Duration = Duration::from_secs(10);
const KILLED: i32 = 128 + libc::SIGKILL;

pub(crate) struct ProcessTree {
    /// The subreaper's pid. The kernel's events for every process in the tree carry it as their origin.
    pub origin: u32,
    pub pid: u32,
    pub stdin: Option<PipeWriter>,
    /// The command's stdout and stderr. Each becomes `None` at EOF.
    pipes: [Option<PipeReader>; 2],
    pub subreaper: Subreaper,
    pub exit_code: Option<i32>,
    /// Whether every process in the tree has exited.
    pub is_gone: bool,
    /// If the tree was killed for exceeding a limit, the message that says which.
    pub limit_hit: Option<String>,
    /// The usage meter and the time of the next sample. `None` if no limit needs to be watched.
    meter: Option<(DescendantMeter, Instant)>,
}

/// The socket to a tree's subreaper. The subreaper kills the tree when the last clone of this is dropped.
#[derive(Clone)]
pub(crate) struct Subreaper(Arc<UnixStream>);

impl Subreaper {
    /// `SIGKILL` goes to the whole tree, and any other signal to the command's process group.
    pub(crate) fn signal(&self, signal: Signal) {
        let _ = (&*self.0).write_all(&[signal as u8]);
    }
}

pub(crate) fn failure(error: impl std::fmt::Display) -> Failure {
    Failure::new(format!("cannot run the command: {error}"))
}

impl ProcessTree {
    /// Starts `program` under a new subreaper. With `merge_stderr`, its stderr goes to the same pipe as its stdout.
    ///
    /// `origin` is also set if exec is denied, so that the broker can find the denial's event.
    pub(crate) fn start(
        worker: &Worker,
        program: &Program,
        merge_stderr: bool,
        origin: &mut u32,
    ) -> Result<Self, Failure> {
        let limits = worker.limits();
        let is_metered = limits.call_memory.or(limits.call_cpu_time_secs).is_some();
        if is_metered && let Err(error) = std::fs::read("/proc/self/stat") {
            return Err(failure(format_args!(
                "its quota is measured in /proc, which the run cannot read ({error}); extend the role `base`"
            )));
        }
        let (their_stdin, stdin) = pipe().map_err(failure)?;
        let (stdout, their_stdout) = pipe().map_err(failure)?;
        let (stderr, their_stderr) = pipe().map_err(failure)?;
        let (mut socket, their_socket) = UnixStream::pair().map_err(failure)?;
        for ours in [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()] {
            fcntl(ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map_err(failure)?;
        }
        let argv: Vec<OsString> = program.argv.iter().map(OsString::from).collect();
        let error_pipe = if merge_stderr { &their_stdout } else { &their_stderr };
        let theirs = [their_stdin.as_fd(), their_stdout.as_fd(), error_pipe.as_fd()];
        let cwd = text::to_path(&program.cwd);
        let command = Command {
            argv: &argv,
            cwd: &cwd,
            env: &program.env,
            stdio: theirs,
            place: Place::UnderSubreaper(their_socket.as_fd()),
            while_held: &|| true,
        };
        let subreaper = worker.children.start(&command).map_err(|failure| {
            let mut refused = None;
            if let Some((pid, program)) = failure.refused {
                *origin = pid.map_or(0, |pid| pid.as_raw().cast_unsigned());
                refused = refused_at(&program, Rights::EXEC);
            }
            let missing = failure.missing.and_then(|path| first_missing(&path));
            Failure { message: failure.message, refused, missing }
        })?;
        *origin = subreaper.as_raw().cast_unsigned();
        drop(their_socket);
        let mut pid = [0; 4];
        socket.read_exact(&mut pid).map_err(failure)?;
        Ok(Self {
            origin: *origin,
            pid: u32::from_ne_bytes(pid),
            stdin: Some(stdin),
            pipes: [Some(stdout), Some(stderr)],
            subreaper: Subreaper(Arc::new(socket)),
            exit_code: None,
            is_gone: false,
            limit_hit: None,
            meter: is_metered.then(|| (DescendantMeter::of(subreaper.as_raw()), Instant::now())),
        })
    }

    /// Returns the command's three pipes, and the socket whose closing kills the tree.
    pub(crate) fn fds(&self) -> Vec<BorrowedFd<'_>> {
        let output = self.pipes.iter().flatten().map(AsFd::as_fd);
        self.stdin.iter().map(AsFd::as_fd).chain(output).chain([self.subreaper.0.as_fd()]).collect()
    }

    /// Waits for one event and handles it. Returns early if `cancel` becomes readable or `deadline` passes.
    ///
    /// Any output is passed to `on_output`, with the stream number 0 for stdout and 1 for stderr.
    pub(crate) fn poll_once(
        &mut self,
        worker: &Worker,
        cancel: Option<&UnixStream>,
        deadline: Option<Instant>,
        mut on_output: impl FnMut(usize, &[u8]),
    ) {
        let readable = self.pipes.iter().flatten().map(AsFd::as_fd).chain(cancel.map(AsFd::as_fd));
        let mut fds: Vec<_> = [self.subreaper.0.as_fd()]
            .into_iter()
            .chain(readable)
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        if let Some(stdin) = &self.stdin {
            fds.push(PollFd::new(stdin.as_fd(), PollFlags::POLLOUT));
        }
        let next_sample = self.meter.as_ref().map(|(_, next)| *next);
        let _ = poll_until(&mut fds, deadline.into_iter().chain(next_sample).min());
        let subreaper_ready = fds[0].any() == Some(true);
        if subreaper_ready {
            self.receive_exit();
        }
        let limit = if subreaper_ready { PIPE_MAX_BYTES + CHUNK_BYTES } else { CHUNK_BYTES };
        for (stream, pipe) in self.pipes.iter_mut().enumerate() {
            drain(pipe, limit, |bytes| on_output(stream, bytes));
        }
        self.measure(worker);
    }

    /// Reads the subreaper's [`Exit`] message. EOF means that the subreaper has exited, and so the tree is gone.
    fn receive_exit(&mut self) {
        let mut exit = Exit::default();
        let received = (&*self.subreaper.0).read_exact(&mut exit).is_ok();
        self.exit_code.get_or_insert(if received { exit[0].into() } else { KILLED });
        self.is_gone = !received || exit[1] == 0;
    }

    /// Samples the tree's usage if a sample is due, and kills the tree if it exceeds a limit.
    fn measure(&mut self, worker: &Worker) {
        let now = Instant::now();
        let Some((family, next)) = &mut self.meter else { return };
        if now < *next || self.is_gone {
            return;
        }
        let limits = worker.limits();
        let listed = usage::list(&mut lock(&worker.children.processes));
        let used = family.measure(&listed, limits.call_memory).unwrap_or_default();
        *next = now + SAMPLE_INTERVAL.max(now.elapsed() * 10);
        let memory = limits.call_memory.filter(|&limit| used.memory > limit).map(limiter::out_of_memory);
        let cpu =
            limits.call_cpu_time_secs.filter(|&limit| used.cpu_millis / 1000 >= limit).map(limiter::out_of_cpu_time);
        if let Some(hit) = memory.or(cpu) {
            self.limit_hit = Some(format!("{hit}, so its processes were killed"));
            self.meter = None;
            self.subreaper.signal(Signal::SIGKILL);
        }
    }
}

/// Reads the data that is available now, up to about `limit` bytes. Sets `pipe` to `None` at EOF or on an error.
fn drain(pipe: &mut Option<PipeReader>, limit: usize, mut on_output: impl FnMut(&[u8])) {
    let mut chunk = [0; CHUNK_BYTES];
    for _ in 0..limit / CHUNK_BYTES {
        match pipe.as_mut().map(|pipe| pipe.read(&mut chunk)) {
            Some(Ok(len @ 1..)) => on_output(&chunk[..len]),
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => return,
            _ => {
                *pipe = None;
                return;
            }
        }
    }
}
