//! Waits for the workers' messages, for commands to exit and for files to change.

use std::os::fd::{AsFd as _, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use agsh_base::error::describe;
use agsh_jobs::changes::{Reply, Request, ToRecorder};
use agsh_sys::process::PidFd;
use agsh_sys::wire;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::journal::Checkpoint;
use crate::recorder::session::Recorder;
use crate::tracker::Occasion;

/// How long after a change a checkpoint is taken, if no call asks for one first. That keeps a user's edit apart from
/// the run's next change to the same file.
const DELAY: Duration = Duration::from_millis(50);
/// The most commands whose exit is awaited. Beyond that, the oldest counts as ended.
const MAX_AWAITED: usize = 128;

/// Serves the run's workers until `stop` is readable.
pub fn serve(recorder: &mut Recorder, mut workers: Vec<UnixStream>, stop: BorrowedFd<'_>) {
    let mut commands: Vec<(String, PidFd)> = Vec::new();
    let mut due: Option<Instant> = None;
    loop {
        let processes = commands.iter().map(|(_, process)| process.as_fd());
        let files = if due.is_none() { recorder.signal() } else { None };
        let fds = [stop].into_iter().chain(processes).chain(workers.iter().map(UnixStream::as_fd)).chain(files);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let left = due.map(|due| due.saturating_duration_since(Instant::now()) + Duration::from_millis(1));
        let timeout = left.map_or(PollTimeout::NONE, |left| left.try_into().unwrap_or(PollTimeout::MAX));
        if wire::retry(|| poll(&mut fds, timeout)).is_err() {
            return;
        }
        let ready: Vec<_> = fds.iter().map(|fd| fd.any() != Some(false)).collect();
        let mut ready = ready.into_iter();
        let mut is_ready = || ready.next() == Some(true);

        let is_stopped = is_ready();
        // A command's exit comes first, since the next command may have begun only after it.
        for (id, _) in commands.extract_if(.., |_| is_ready()) {
            recorder.end_command(id);
        }
        if is_stopped {
            return;
        }
        workers.retain(|worker| !is_ready() || answer(recorder, worker, &mut commands).is_ok());
        if is_ready() {
            due = Some(Instant::now() + DELAY.max(recorder.rest_left()));
        } else if due.take_if(|due| *due <= Instant::now()).is_some() {
            recorder.checkpoint(Occasion::Timer, Checkpoint::default());
        }
    }
}

fn answer(recorder: &mut Recorder, worker: &UnixStream, commands: &mut Vec<(String, PidFd)>) -> std::io::Result<()> {
    let (message, mut fds) = wire::receive_with::<ToRecorder>(worker)?;
    let reply = match (&message.request, fds.pop().map(PidFd::from)) {
        (Request::CommandBegins { argv }, Some(process)) => {
            if commands.len() == MAX_AWAITED {
                recorder.end_command(commands.remove(0).0);
            }
            let id = process.pid().and_then(|pid| recorder.begin_command(argv, pid));
            commands.extend(id.map(|id| (id, process)));
            Ok(Reply::default())
        }
        _ => recorder.answer(message).map_err(|error| describe(error.as_ref())),
    };
    // A reply that is too large is refused before any of it is sent.
    wire::send(worker, &reply).or_else(|error| wire::send(worker, &Err::<Reply, _>(format!("cannot answer: {error}"))))
}
