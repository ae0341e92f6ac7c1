//! Receives jobs from the broker and dispatches them. Each connection has a thread, which runs one job at a time.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use agsh_base::text::to_path;
use agsh_common::marks::Marks;
use agsh_jobs::changes::ToRecorder;
use agsh_jobs::commands::{CommandNews, HeldCommand};
use agsh_jobs::details::{FollowRequest, SocketJob};
use agsh_jobs::job::{Done, Failure, Job, Reply};
use agsh_sys::wire;
use nix::unistd::gettid;
use serde::Serialize;

use crate::background::Background;
use crate::files::{edit, list, make_dir, move_path, read, remove, search, write};
use crate::limiter::JobLimiter;
use crate::process_tree::ProcessTree;
use crate::state::Worker;
use crate::{exec, socket_holder, sockets};

/// The stack size of a job thread. Compiling the most deeply nested regex that a search accepts needs a large stack,
/// and untouched pages cost no memory.
const STACK_BYTES: usize = 4 << 20;
/// The I/O timeout on the broker's socket when the supervisor thread has to serve a job itself.
const BROKER_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) fn serve(worker: &Arc<Worker>, background: &Arc<Background>, broker: UnixStream) {
    let broker = Arc::new(broker);
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn({
        let worker = Arc::clone(worker);
        let background = Arc::clone(background);
        let broker = Arc::clone(&broker);
        move || {
            let _ = wire::send(&broker, &Reply::<()>::Thread(gettid().as_raw().cast_unsigned()));
            while let Ok(job) = wire::receive(&broker) {
                if run_job(&worker, &background, &broker, job).is_err() {
                    break;
                }
            }
        }
    });
    if let Err(error) = thread {
        let _ = serve_without_a_thread(worker, background, &broker, &error);
    }
}

/// Serves one job on the supervisor thread, so that a run at its process limit can still list, read and kill its
/// background jobs. The supervisor must not block, so the job's wait and grace period are set to zero.
fn serve_without_a_thread(
    worker: &Arc<Worker>,
    background: &Background,
    broker: &UnixStream,
    error: &std::io::Error,
) -> std::io::Result<()> {
    broker.set_read_timeout(Some(BROKER_TIMEOUT))?;
    broker.set_write_timeout(Some(BROKER_TIMEOUT))?;
    let job = wire::receive(broker)?;
    wire::send(broker, &Reply::<()>::Closing)?;
    match job {
        Job::List => run_job(worker, background, broker, job),
        Job::Follow(request) => {
            run_job(worker, background, broker, Job::Follow(FollowRequest { wait_millis: 0, ..request }))
        }
        Job::Kill { job_id, .. } => run_job(worker, background, broker, Job::Kill { job_id, grace_millis: 0 }),
        _ => send_result::<()>(
            broker,
            Err(Failure::new(format!("the run cannot start another thread or process: {error}"))),
        ),
    }
}

fn run_job(worker: &Arc<Worker>, background: &Background, broker: &UnixStream, job: Job) -> std::io::Result<()> {
    let limiter = &JobLimiter::new(broker, worker.limits());
    let path_check = &worker.children.path_check;
    match job {
        Job::ReadFile { path, part } => send_result(broker, read::read(path_check, limiter, &to_path(&path), &part)),
        Job::WriteFile { path, content, may_stage } => {
            send_result(broker, write::write(worker, limiter, &to_path(&path), &content, may_stage))
        }
        Job::ListDir { path, max_entries } => send_result(broker, list::list(path_check, &to_path(&path), max_entries)),
        Job::OpenDir { path } => send_result(broker, list::open_directory(path_check, &to_path(&path))),
        Job::FileFacts { path } => send_result(broker, read::metadata(path_check, limiter, &to_path(&path))),
        Job::EditFile { path, edits, dry_run, may_stage } => {
            send_result(broker, edit::edit(worker, limiter, &to_path(&path), &edits, dry_run, may_stage))
        }
        Job::MakeDir { path } => send_result(broker, make_dir::make_directory(path_check, &to_path(&path))),
        Job::Move { from, to, overwrite } => {
            send_result(broker, move_path::move_path(worker, limiter, &to_path(&from), &to_path(&to), overwrite))
        }
        Job::Remove { path, recursive } => {
            send_result(broker, remove::remove(worker, limiter, &to_path(&path), recursive))
        }
        Job::Find(scope) => send_result(broker, search::find(worker, limiter, &scope)),
        Job::Search(request) => send_result(broker, search::search(worker, limiter, &request)),
        Job::SetEnv { name, value } => send_result(broker, worker.children.environment.set(&name, value)),
        Job::Start(program) | Job::StartWithEnv(program) => {
            wire::send(broker, &Reply::Done(background.start(worker, &program)))
        }
        Job::Follow(request) => send_result(broker, background.follow(limiter, &request)),
        Job::List => send_result(broker, Ok(background.list())),
        Job::Feed { job_id, input, close, wait_millis } => {
            send_result(broker, background.write(limiter, &job_id, &input, close, wait_millis))
        }
        Job::Kill { job_id, grace_millis } => {
            send_result(broker, background.kill(&job_id, Duration::from_millis(grace_millis)))
        }
        Job::Exec(job) | Job::ExecWithEnv(job) => {
            wire::send(broker, &Reply::Done(exec::run(worker, background, limiter, &job)))
        }
        Job::Socket(job) => worker.sockets.run_job(broker, job),
        Job::MeasureMemory => send_result(broker, Ok(worker.children.memory())),
        Job::Changes(request) => {
            let running = background.list().into_iter().filter(|job| job.running).map(|job| job.job_id);
            let message = ToRecorder { request, running_jobs: Some(running.collect()) };
            send_result(broker, worker.commands.recorder.ask(&message, &[]))
        }
        Job::FindSocket(inode) => socket_holder::find(&worker.commands, broker, inode),
        Job::WatchCommands { after, ended } => watch_commands(worker, limiter, after, &ended),
        Job::ApproveCommands(tickets) => send_result(broker, Ok(worker.children.programs.gate.approve(tickets))),
        Job::RefuseCommand(id) => {
            worker.children.programs.gate.refuse(id);
            send_result(broker, Ok(()))
        }
        Job::StartServer(program) => {
            let mut origin = 0;
            let tree = ProcessTree::start(worker, &program, false, &mut origin);
            let result = tree.as_ref().map(drop).map_err(Failure::clone);
            let fds = tree.as_ref().map(ProcessTree::fds).unwrap_or_default();
            wire::send_with(broker, &Reply::Done(Done { origin, result }), &fds)
        }
        Job::SyncSwitches(causes) => send_result(broker, path_check.sync_switches(causes)),
        Job::LendMarked(addresses, marks) => {
            sockets::with_marks(Marks(marks), || worker.sockets.run_job(broker, SocketJob::Lend(addresses)))
        }
    }
}

fn watch_commands(worker: &Worker, limiter: &JobLimiter<'_>, after: u64, known: &[u32]) -> std::io::Result<()> {
    let (ended, held) = worker.children.programs.gate.watch(after, known, || limiter.is_cancelled());
    let starter = held.as_ref().filter(|(_, held)| !held.is_by_worker).map(|(_, held)| held.starter);
    let (process, fds) = starter.and_then(|pid| socket_holder::describe(&worker.commands, pid)).unzip();
    let held = held.map(|(id, held)| {
        let thread = held.is_by_worker.then(|| held.starter.as_raw().cast_unsigned());
        HeldCommand { id, argv: held.argv, rule: held.rule, process, thread }
    });
    let fds: Vec<_> = fds.iter().flatten().map(AsFd::as_fd).collect();
    wire::send_with(limiter.broker, &Reply::Done(Done { origin: 0, result: Ok(CommandNews { ended, held }) }), &fds)
}

/// Sends a job's result. The origin is this thread's id, since this thread made the job's system calls.
fn send_result<T: Serialize>(broker: &UnixStream, result: Result<T, Failure>) -> std::io::Result<()> {
    wire::send(broker, &Reply::Done(Done { origin: gettid().as_raw().cast_unsigned(), result }))
}
