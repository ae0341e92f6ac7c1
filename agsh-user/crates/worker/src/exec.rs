//! Runs one command for a verb, and collects its output.

use std::io::{ErrorKind, Write as _};
use std::sync::Arc;
use std::time::{Duration, Instant};

use agsh_jobs::details::{Exec, ExecResult};
use agsh_jobs::job::Done;
use agsh_sys::clock;
use nix::sys::signal::Signal;

use crate::background::Background;
use crate::limiter::JobLimiter;
use crate::output::Output;
use crate::process_tree::{KILL_TIMEOUT, ProcessTree};
use crate::state::Worker;

/// How often the last line of output is sent to the broker as progress.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

/// Runs the command to its end. Any processes that it leaves running become a background job.
pub(crate) fn run(
    worker: &Arc<Worker>,
    background: &Background,
    limiter: &JobLimiter<'_>,
    job: &Exec,
) -> Done<ExecResult> {
    let mut origin = 0;
    let since = clock::since_boot();
    let result = ProcessTree::start(worker, &job.program, false, &mut origin).map(|mut tree| {
        let mut finished = run_to_end(worker, limiter, &mut tree, job);
        if !tree.is_gone {
            match background.adopt(worker, tree, &job.program, since) {
                Ok(job_id) => finished.job_id = Some(job_id),
                Err(failure) => {
                    finished.limit_hit = Some(format!("what the command left running was killed: {}", failure.message));
                }
            }
        }
        finished
    });
    Done { origin, result }
}

/// Feeds the command's stdin and collects its output until it exits. Kills all its processes on a timeout, a
/// cancellation or an exceeded limit.
fn run_to_end(worker: &Worker, limiter: &JobLimiter<'_>, tree: &mut ProcessTree, job: &Exec) -> ExecResult {
    let deadline = Instant::now().checked_add(Duration::from_millis(job.timeout_millis));
    let mut outputs = [Output::new(job.max_output_bytes), Output::new(job.max_output_bytes)];
    let mut input = job.stdin.as_bytes();
    let mut next_progress = Instant::now();
    let mut on_output = |stream: usize, bytes: &[u8]| {
        outputs[stream].push(bytes);
        if job.progress && Instant::now() >= next_progress {
            next_progress = Instant::now() + PROGRESS_INTERVAL;
            limiter.send_progress(bytes);
        }
    };
    let mut timed_out = false;
    while tree.exit_code.is_none() && tree.limit_hit.is_none() && !timed_out {
        write_stdin(tree, &mut input);
        tree.poll_once(worker, Some(limiter.broker), deadline, &mut on_output);
        timed_out = tree.exit_code.is_none()
            && (deadline.is_some_and(|deadline| Instant::now() >= deadline) || limiter.is_cancelled());
    }
    tree.stdin = None;
    if timed_out || tree.limit_hit.is_some() {
        tree.subreaper.signal(Signal::SIGKILL);
        let deadline = Instant::now() + KILL_TIMEOUT;
        while !tree.is_gone && Instant::now() < deadline {
            tree.poll_once(worker, None, Some(deadline), &mut on_output);
        }
    }
    let truncated = outputs.iter().any(Output::is_truncated);
    let [stdout, stderr] = outputs.map(Output::into_text);
    let exit_code = tree.exit_code.unwrap_or(u8::MAX.into());
    ExecResult { exit_code, stdout, stderr, truncated, timed_out, limit_hit: tree.limit_hit.clone(), job_id: None }
}

/// Writes as much of `input` as the pipe accepts. Closes the pipe after the last byte, or on an error.
fn write_stdin(tree: &mut ProcessTree, input: &mut &[u8]) {
    match tree.stdin.as_mut().map(|stdin| stdin.write(input)) {
        Some(Ok(len)) if len < input.len() => *input = &input[len..],
        Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
        _ => tree.stdin = None,
    }
}
