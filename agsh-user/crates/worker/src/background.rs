//! The run's background jobs. The worker holds the jobs and their output, so they survive a restart of the broker.

use std::collections::VecDeque;
use std::io::{ErrorKind, PipeWriter, Write as _};
use std::os::fd::AsFd as _;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use agsh_base::sync::lock;
use agsh_base::text;
use agsh_jobs::details::{FollowRequest, JobOutput, JobState, Program};
use agsh_jobs::job::{Done, Failure, MAX_RUNNING_JOBS};
use agsh_sys::clock;
use aho_corasick::AhoCorasick;
use nix::poll::{PollFd, PollFlags};
use nix::sys::signal::Signal;

use crate::limiter::JobLimiter;
use crate::poll::poll_until;
use crate::process_tree::{self, KILL_TIMEOUT, ProcessTree, Subreaper};
use crate::state::Worker;

/// The most jobs that are listed. Beyond this, the oldest finished job is dropped.
const MAX_LISTED_JOBS: usize = 64;
/// The most output that is buffered for each job. Older output is discarded.
const MAX_OUTPUT_BYTES: usize = 1 << 20;
/// How much of a job's command line is kept for listings.
const MAX_COMMAND_BYTES: usize = 200;
/// How often a waiting call checks for cancellation and sends new output as progress.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(crate) struct Background(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// How many jobs have been added. It numbers their ids.
    started: u64,
    /// Slots reserved for programs that are still starting, so that the job limit never rejects a program that has
    /// already run.
    starting: usize,
    jobs: Vec<Arc<Job>>,
}

struct Job {
    subreaper: Subreaper,
    stdin: Mutex<Option<PipeWriter>>,
    record: Mutex<JobRecord>,
    changed: Condvar,
}

struct JobRecord {
    state: JobState,
    /// The most recent output. It starts `discarded` bytes into all that the job has written.
    output: VecDeque<u8>,
    discarded: usize,
}

impl Table {
    fn check_room(&self) -> Result<(), Failure> {
        if self.jobs.iter().filter(|job| job.state().running).count() + self.starting >= MAX_RUNNING_JOBS {
            return Err(Failure::too_many_jobs());
        }
        Ok(())
    }
}

impl Background {
    pub(crate) fn start(&self, worker: &Arc<Worker>, program: &Program) -> Done<JobState> {
        let mut origin = 0;
        let since = clock::since_boot();
        let mut table = lock(&self.0);
        if let Err(failure) = table.check_room() {
            return Done { origin, result: Err(failure) };
        }
        table.starting += 1;
        drop(table);
        let tree = ProcessTree::start(worker, program, true, &mut origin);
        let mut table = lock(&self.0);
        table.starting -= 1;
        let job_id = tree.and_then(|tree| Self::add(&mut table, worker, tree, program, since));
        drop(table);
        Done { origin, result: job_id.and_then(|job_id| Ok(self.find(&job_id)?.state())) }
    }

    /// Turns the running `tree` into a background job, and returns the job's id. On failure the tree is killed.
    pub(crate) fn adopt(
        &self,
        worker: &Arc<Worker>,
        tree: ProcessTree,
        program: &Program,
        since: Duration,
    ) -> Result<String, Failure> {
        Self::add(&mut lock(&self.0), worker, tree, program, since)
    }

    fn add(
        table: &mut Table,
        worker: &Arc<Worker>,
        mut tree: ProcessTree,
        program: &Program,
        since: Duration,
    ) -> Result<String, Failure> {
        table.check_room()?;
        table.started += 1;
        let job_id = format!("j{}", table.started);
        let mut command = program.argv.join(" ");
        command.truncate(command.floor_char_boundary(MAX_COMMAND_BYTES));
        let ProcessTree { pid, origin, exit_code, .. } = tree;
        let state = JobState {
            job_id: job_id.clone(),
            command,
            pid,
            running: true,
            exit_code,
            limit_hit: None,
            origin,
            since,
            call_id: program.call_id,
        };
        let job = Arc::new(Job {
            subreaper: tree.subreaper.clone(),
            stdin: Mutex::new(tree.stdin.take()),
            record: Mutex::new(JobRecord { state, output: VecDeque::new(), discarded: 0 }),
            changed: Condvar::new(),
        });
        let monitored = Arc::clone(&job);
        let worker = Arc::clone(worker);
        std::thread::Builder::new().spawn(move || monitored.monitor(&worker, tree)).map_err(process_tree::failure)?;
        if table.jobs.len() >= MAX_LISTED_JOBS
            && let Some(oldest) = table.jobs.iter().position(|job| !job.state().running)
        {
            table.jobs.remove(oldest);
        }
        table.jobs.push(job);
        Ok(job_id)
    }

    pub(crate) fn list(&self) -> Vec<JobState> {
        lock(&self.0).jobs.iter().map(|job| job.state()).collect()
    }

    fn find(&self, job_id: &str) -> Result<Arc<Job>, Failure> {
        let found = lock(&self.0).jobs.iter().find(|job| lock(&job.record).state.job_id == job_id).cloned();
        found.ok_or_else(|| {
            Failure::new(format!("there is no job {job_id}; list_jobs lists the last {MAX_LISTED_JOBS}"))
        })
    }

    /// Waits until the job ends or writes the text in `request.until`, and returns a page of its output. A timeout or a
    /// cancellation also ends the wait.
    pub(crate) fn follow(&self, limiter: &JobLimiter<'_>, request: &FollowRequest) -> Result<JobOutput, Failure> {
        let job = self.find(&request.job_id)?;
        let until = match &request.until {
            Some(text) => Some(AhoCorasick::new([text]).map_err(process_tree::failure)?),
            None => None,
        };
        let deadline = Instant::now() + Duration::from_millis(request.wait_millis);
        let mut record = lock(&job.record);
        if request.offset > record.end() {
            let end = record.end();
            return Err(Failure::new(format!(
                "the offset {} lies past the job's output, of {end} bytes",
                request.offset
            )));
        }
        let had_exited = record.state.exit_code.is_some();
        let mut seen = request.offset;
        let mut next_progress = Instant::now();
        loop {
            let is_met = match &until {
                Some(until) => {
                    let from = seen.saturating_sub(until.max_pattern_len()).max(request.offset);
                    record.end() > seen && until.is_match(record.output_from(from))
                }
                None => record.state.exit_code.is_some() && !had_exited,
            };
            let left = deadline.saturating_duration_since(Instant::now());
            if is_met || !record.state.running || left.is_zero() || limiter.is_cancelled() {
                return Ok(record.page(request.offset, request.max_bytes));
            }
            if request.progress && record.end() > seen && Instant::now() >= next_progress {
                next_progress = Instant::now() + POLL_INTERVAL;
                limiter.send_progress(record.output_from(seen));
            }
            seen = record.end();
            record =
                job.changed.wait_timeout(record, left.min(POLL_INTERVAL)).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Writes `input` to the job's stdin, and returns how many bytes were written before the timeout. `close` takes
    /// effect only if all of them were.
    pub(crate) fn write(
        &self,
        limiter: &JobLimiter<'_>,
        job_id: &str,
        input: &str,
        close: bool,
        wait_millis: u64,
    ) -> Result<usize, Failure> {
        let job = self.find(job_id)?;
        let closed = || Failure::new(format!("cannot write to the job {job_id}: its input is closed, or it has ended"));
        let deadline = Instant::now() + Duration::from_millis(wait_millis);
        let mut stdin = lock(&job.stdin);
        let mut written = 0;
        let pipe = stdin.as_mut().ok_or_else(closed)?;
        while written < input.len() {
            match pipe.write(&input.as_bytes()[written..]) {
                Ok(len) => written += len,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let mut fds = [
                        PollFd::new(pipe.as_fd(), PollFlags::POLLOUT),
                        PollFd::new(limiter.broker.as_fd(), PollFlags::POLLIN),
                    ];
                    if !poll_until(&mut fds, Some(deadline)).is_ok_and(|in_time| in_time) || limiter.is_cancelled() {
                        return Ok(written);
                    }
                }
                Err(_) => return Err(closed()),
            }
        }
        if close {
            *stdin = None;
        }
        Ok(written)
    }

    /// Sends SIGTERM, and SIGKILL after `grace`. Returns once all the job's processes are gone, or after
    /// [`KILL_TIMEOUT`].
    pub(crate) fn kill(&self, job_id: &str, grace: Duration) -> Result<JobState, Failure> {
        let job = self.find(job_id)?;
        for (signal, timeout) in [(Signal::SIGTERM, grace), (Signal::SIGKILL, KILL_TIMEOUT)] {
            if !timeout.is_zero() {
                job.subreaper.signal(signal);
                let _woken = job.changed.wait_timeout_while(lock(&job.record), timeout, |record| record.state.running);
            }
        }
        Ok(job.state())
    }
}

impl Job {
    fn state(&self) -> JobState {
        lock(&self.record).state.clone()
    }

    /// Collects the job's output and exit status until all its processes are gone. It runs on the job's own thread.
    fn monitor(&self, worker: &Worker, mut tree: ProcessTree) {
        while !tree.is_gone {
            tree.poll_once(worker, None, None, |_, bytes| lock(&self.record).push(bytes));
            let mut record = lock(&self.record);
            record.state.running = !tree.is_gone;
            record.state.exit_code = tree.exit_code;
            record.state.limit_hit.clone_from(&tree.limit_hit);
            self.changed.notify_all();
        }
        *lock(&self.stdin) = None;
    }
}

impl JobRecord {
    fn end(&self) -> usize {
        self.discarded + self.output.len()
    }

    fn push(&mut self, bytes: &[u8]) {
        let excess = (self.output.len() + bytes.len()).saturating_sub(MAX_OUTPUT_BYTES).min(self.output.len());
        self.output.drain(..excess);
        self.discarded += excess;
        self.output.extend(bytes);
    }

    fn output_from(&mut self, offset: usize) -> &[u8] {
        &self.output.make_contiguous()[offset.saturating_sub(self.discarded)..]
    }

    fn page(&mut self, offset: usize, max_bytes: usize) -> JobOutput {
        let state = self.state.clone();
        let start = offset.max(self.discarded);
        let total = self.end();
        let rest = self.output_from(start);
        let mut page = &rest[..rest.len().min(max_bytes)];
        // If more output can follow, an incomplete UTF-8 sequence at the end is left for the next page.
        if (state.running || page.len() < rest.len())
            && let Some(last) = page.utf8_chunks().last()
            && str::from_utf8(last.invalid()).is_err_and(|error| error.error_len().is_none())
        {
            page = &page[..page.len() - last.invalid().len()];
        }
        let next_offset = start + page.len();
        let more = total - start > max_bytes;
        JobOutput { state, output: text::from_bytes(page), next_offset, more, lost: start - offset }
    }
}
