//! Takes jobs from the broker: a thread for each connection, and one job at a time on each.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use agsh_base::text::to_path;
use agsh_jobs::details::Follow;
use agsh_jobs::job::{Done, Failure, Job, Reply};
use agsh_sys::wire;
use nix::unistd::gettid;
use serde::Serialize;

use crate::background::Background;
use crate::exec;
use crate::files::{edit, list, make_dir, move_path, read, remove, search, write};
use crate::limiter::JobLimiter;
use crate::state::Worker;

/// Compiling the deepest pattern that a search takes recurses far. Only the part that is used takes memory.
const STACK_BYTES: usize = 4 << 20;
/// How long the supervisor waits for the broker, if it has to take a job itself.
const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) fn serve(worker: &Arc<Worker>, background: &Arc<Background>, broker: UnixStream) {
    let broker = Arc::new(broker);
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn({
        let worker = Arc::clone(worker);
        let background = Arc::clone(background);
        let broker = Arc::clone(&broker);
        move || {
            while let Ok(job) = wire::receive(&broker) {
                if work(&worker, &background, &broker, job).is_err() {
                    break;
                }
            }
        }
    });
    if let Err(error) = thread {
        let _ = serve_without_a_thread(worker, background, &broker, &error);
    }
}

/// A run at its limit of processes can still see its jobs and end them. The supervisor does that, and must not wait.
fn serve_without_a_thread(
    worker: &Arc<Worker>,
    background: &Background,
    line: &UnixStream,
    error: &std::io::Error,
) -> std::io::Result<()> {
    line.set_read_timeout(Some(PATIENCE)).and_then(|()| line.set_write_timeout(Some(PATIENCE)))?;
    let job = wire::receive(line)?;
    wire::send(line, &Reply::<()>::Closing)?;
    match job {
        Job::List => work(worker, background, line, job),
        Job::Follow(order) => work(worker, background, line, Job::Follow(Follow { wait_millis: 0, ..order })),
        Job::Kill { job_id, .. } => work(worker, background, line, Job::Kill { job_id, grace_millis: 0 }),
        _ => answer::<()>(line, Err(Failure::new(format!("the run cannot start another thread or process: {error}")))),
    }
}

fn work(worker: &Arc<Worker>, background: &Background, line: &UnixStream, job: Job) -> std::io::Result<()> {
    let pace = &JobLimiter::new(line, worker.limits());
    let gate = &worker.children.gate;
    match job {
        Job::ReadFile { path, part } => answer(line, read::read(gate, pace, &to_path(&path), &part)),
        Job::WriteFile { path, content, may_stage } => {
            answer(line, write::write(worker, pace, &to_path(&path), &content, may_stage))
        }
        Job::ListDir { path, max_entries } => answer(line, list::list(gate, &to_path(&path), max_entries)),
        Job::OpenDir { path } => answer(line, list::open_directory(gate, &to_path(&path))),
        Job::FileFacts { path } => answer(line, read::facts(gate, pace, &to_path(&path))),
        Job::EditFile { path, edits, dry_run, may_stage } => {
            answer(line, edit::edit(worker, pace, &to_path(&path), &edits, dry_run, may_stage))
        }
        Job::MakeDir { path } => answer(line, make_dir::make_directory(gate, &to_path(&path))),
        Job::Move { from, to, overwrite } => {
            answer(line, move_path::relocate(worker, pace, &to_path(&from), &to_path(&to), overwrite))
        }
        Job::Remove { path, recursive } => answer(line, remove::remove(worker, pace, &to_path(&path), recursive)),
        Job::Find(scope) => answer(line, search::find(worker, pace, &scope)),
        Job::Search(order) => answer(line, search::search(worker, pace, &order)),
        Job::SetEnv { name, value } => answer(line, worker.children.environment.set(&name, value)),
        Job::Start(program) => wire::send(line, &Reply::Done(background.start(worker, &program))),
        Job::Follow(order) => answer(line, background.follow(pace, &order)),
        Job::List => answer(line, Ok(background.list())),
        Job::Feed { job_id, input, close, wait_millis } => {
            answer(line, background.write(pace, &job_id, &input, close, wait_millis))
        }
        Job::Kill { job_id, grace_millis } => {
            answer(line, background.kill(&job_id, Duration::from_millis(grace_millis)))
        }
        Job::Exec(job) => wire::send(line, &Reply::Done(exec::run(worker, background, pace, &job))),
        Job::Socket(job) => worker.sockets.work(line, job),
    }
}

fn answer<T: Serialize>(line: &UnixStream, result: Result<T, Failure>) -> std::io::Result<()> {
    wire::send(line, &Reply::Done(Done { origin: gettid().as_raw().cast_unsigned(), result }))
}
