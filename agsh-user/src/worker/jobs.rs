//! Takes jobs from the broker: a thread for each connection, and one job at a time on each.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use serde::Serialize;

use super::messages::{Done, Failure, Job, Reply};
use super::{Worker, exec, files};
use crate::wire;

/// Jobs recurse nowhere, and their stacks count against the run's memory.
const STACK_BYTES: usize = 256 << 10;

pub fn serve(worker: &Arc<Worker>, broker: UnixStream) {
    let (worker, broker) = (Arc::clone(worker), Arc::new(broker));
    let line = Arc::clone(&broker);
    let thread = std::thread::Builder::new()
        .stack_size(STACK_BYTES)
        .spawn(move || while wire::receive(&line).and_then(|job| work(&worker, &line, job)).is_ok() {});
    if let Err(error) = thread {
        let message = format!("the run cannot start another thread or process: {error}");
        let _ = wire::receive::<Job>(&broker)
            .and_then(|_| wire::send(&broker, &Reply::<()>::Closing))
            .and_then(|()| answer::<()>(&broker, Err(Failure::new(message))));
    }
}

fn work(worker: &Worker, line: &UnixStream, job: Job) -> std::io::Result<()> {
    let gate = &worker.children.gate;
    match job {
        Job::ReadFile { path, max_bytes } => answer(line, files::read(gate, path.as_ref(), max_bytes)),
        Job::WriteFile { path, content } => answer(line, files::write(gate, path.as_ref(), &content)),
        Job::ListDir { path, max_entries } => answer(line, files::list(gate, path.as_ref(), max_entries)),
        Job::OpenDir { path } => answer(line, files::open_directory(gate, path.as_ref())),
        Job::Socket(job) => worker.sockets.work(line, job),
        Job::Exec(job) => wire::send(line, &Reply::Done(exec::run(worker, line, &job))),
    }
}

fn answer<T: Serialize>(line: &UnixStream, result: Result<T, Failure>) -> std::io::Result<()> {
    wire::send(line, &Reply::Done(Done { origin: nix::unistd::gettid().as_raw().cast_unsigned(), result }))
}
