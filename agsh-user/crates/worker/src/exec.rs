//! Runs one command for a verb, and collects its output.

use std::io::{ErrorKind, Write as _};
use std::sync::Arc;
use std::time::{Duration, Instant};

use agsh_jobs::details::{Exec, Finished};
use agsh_jobs::job::Done;
use agsh_sys::clock;
use nix::sys::signal::Signal;

use crate::background::Background;
use crate::limiter::JobLimiter;
use crate::output::Output;
use crate::state::Worker;
use crate::tree::{DYING, Tree};

/// How often the last line of output is passed on as progress.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

pub(crate) fn run(worker: &Arc<Worker>, background: &Background, pace: &JobLimiter<'_>, job: &Exec) -> Done<Finished> {
    let mut origin = 0;
    let since = clock::since_boot();
    let result = Tree::start(worker, &job.program, false, &mut origin).map(|mut tree| {
        let mut finished = finish(worker, pace, &mut tree, job);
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

fn finish(worker: &Worker, pace: &JobLimiter<'_>, tree: &mut Tree, job: &Exec) -> Finished {
    let deadline = Instant::now().checked_add(Duration::from_millis(job.timeout_millis));
    let mut outputs = [(); 2].map(|()| Output::new(job.max_output_bytes));
    let (mut input, mut next_news) = (job.stdin.as_bytes(), Instant::now());
    let mut take = |stream: usize, bytes: &[u8]| {
        outputs[stream].push(bytes);
        if job.progress && Instant::now() >= next_news {
            next_news = Instant::now() + PROGRESS_INTERVAL;
            pace.tell(bytes);
        }
    };
    let mut timed_out = false;
    while tree.exit_code.is_none() && tree.limit_hit.is_none() && !timed_out {
        feed(tree, &mut input);
        tree.pump(worker, Some(pace.line), deadline, &mut take);
        timed_out = tree.exit_code.is_none()
            && (deadline.is_some_and(|deadline| Instant::now() >= deadline) || pace.is_cancelled());
    }
    tree.stdin = None;
    if timed_out || tree.limit_hit.is_some() {
        tree.subreaper.signal(Signal::SIGKILL);
        let deadline = Instant::now() + DYING;
        while !tree.is_gone && Instant::now() < deadline {
            tree.pump(worker, None, Some(deadline), &mut take);
        }
    }
    let truncated = outputs.iter().any(Output::is_truncated);
    let [stdout, stderr] = outputs.map(Output::into_text);
    let exit_code = tree.exit_code.unwrap_or(u8::MAX.into());
    Finished { exit_code, stdout, stderr, truncated, timed_out, limit_hit: tree.limit_hit.clone(), job_id: None }
}

fn feed(tree: &mut Tree, input: &mut &[u8]) {
    match tree.stdin.as_mut().map(|stdin| stdin.write(input)) {
        Some(Ok(len)) if len < input.len() => *input = &input[len..],
        Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
        _ => tree.stdin = None,
    }
}
