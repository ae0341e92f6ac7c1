//! Tells apart the commands that the run's own command starts, as an agent with its own tools does.
//!
//! Such a command is a child of the run's own command, or a process that leaves its process group. Agents start each
//! shell in a new group, and often are themselves the child of a wrapper script. The BPF programs have the same rule.

use std::collections::VecDeque;
use std::os::fd::AsFd as _;
use std::path::Path;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use agsh_base::sync::lock;
use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_ipc::rules::Rules;
use agsh_jobs::changes::{Request, ToRecorder};
use agsh_sys::notify::{Answer, Call, Listener};
use agsh_sys::process::PidFd;
use agsh_sys::stat::Stat;
use nix::unistd::{Pid, getpgid};

use crate::recorder::RecorderLink;
use crate::remote_memory;

/// A command waits for a checkpoint before it starts. This many may do so in a burst, and then one in each
/// [`INTERVAL`]. The rest count as the run's own command, so that a script that starts thousands stays quick.
const BURST: u32 = 256;
const INTERVAL: Duration = Duration::from_millis(20);
/// How many commands are remembered, so that one which executes another program is not announced again.
const REMEMBERED: usize = 64;
const MAX_ARGUMENTS: usize = 64;

pub(crate) struct Commands {
    /// The run's own command, which leads its process group.
    pub own: OnceLock<Pid>,
    pub recorder: RecorderLink,
    rules: Arc<Rules>,
    may_read_proc: OnceLock<bool>,
    announced: Mutex<Announced>,
}

struct Announced {
    /// Each pid with its start time.
    processes: VecDeque<(Pid, u64)>,
    /// When the allowance of [`BURST`] will be whole again.
    repaid: Instant,
}

impl Commands {
    pub(crate) fn new(recorder: RecorderLink, rules: Arc<Rules>) -> Self {
        let announced = Mutex::new(Announced { processes: VecDeque::new(), repaid: Instant::now() });
        Self { own: OnceLock::new(), recorder, rules, may_read_proc: OnceLock::new(), announced }
    }

    /// Whether the manifest lets the worker look at its processes. Otherwise each try would be logged as a denial.
    pub(crate) fn may_read_proc(&self) -> bool {
        let may_read =
            || self.rules.evaluator().is_ok_and(|it| it.rights(Path::new("/proc/2/stat")).contains(Rights::READ));
        *self.may_read_proc.get_or_init(may_read)
    }

    /// Returns the command that the last of `lineage` belongs to. The first is a child of the worker.
    pub(crate) fn command_of(&self, lineage: &[Pid]) -> Option<Pid> {
        let own = *self.own.get()?;
        let group = |pid: Pid| getpgid(Some(pid)).ok();
        match lineage {
            [first, rest @ ..] if *first == own => {
                rest.iter().find(|&&pid| group(pid) != Some(own)).or(rest.first()).or(Some(first)).copied()
            }
            _ => group(*lineage.first()?),
        }
    }

    fn new_command(&self, pid: Pid) -> bool {
        let Some(&own) = self.own.get() else {
            // Nothing else runs in the worker's session before the run's own command does.
            if nix::unistd::getsid(Some(pid)) == nix::unistd::getsid(None) {
                let _ = self.own.set(pid);
            }
            return false;
        };
        let mut announced = lock(&self.announced);
        let now = Instant::now();
        if pid == own || self.recorder.is_closed() || announced.repaid > now + INTERVAL * BURST || !self.may_read_proc()
        {
            return false;
        }
        let Ok(stat) = Stat::read(pid.as_raw()) else { return false };
        let parent = Pid::from_raw(stat.parent);
        let is_command = parent == own || (getpgid(Some(pid)) != Ok(own) && getpgid(Some(parent)) == Ok(own));
        if !is_command || announced.processes.contains(&(pid, stat.start_ticks)) {
            return false;
        }
        announced.processes.push_front((pid, stat.start_ticks));
        announced.processes.truncate(REMEMBERED);
        announced.repaid = announced.repaid.max(now) + INTERVAL;
        true
    }
}

/// Lets each stopped `execve` go on, after a checkpoint if it starts a command. The wait is on a thread of its own, since
/// a signal can make a call fail for as long as the listener has not picked it up.
pub(crate) struct Announcer {
    commands: Arc<Commands>,
    listener: Arc<Listener>,
    waiting: SyncSender<(Call, Request, PidFd)>,
}

impl Announcer {
    /// The thread lasts as long as the run. One for each command would use up the run's limit on processes.
    pub(crate) fn start(commands: Arc<Commands>, listener: Arc<Listener>) -> Self {
        let (waiting, queue) = sync_channel::<(Call, Request, PidFd)>(BURST as usize);
        let announcer = Self { commands: Arc::clone(&commands), listener: Arc::clone(&listener), waiting };
        // Without the thread, the queue is closed and no command is announced.
        let _ = std::thread::Builder::new().spawn(move || {
            for (call, request, process) in queue {
                let _ = commands.recorder.ask(&ToRecorder { request, running_jobs: None }, &[process.as_fd()]);
                listener.answer(&call, Answer::Continue);
            }
        });
        announcer
    }

    pub(crate) fn on_execve(&self, call: Call) {
        let is_queued = self.commands.new_command(call.thread)
            && PidFd::open(call.thread).is_ok_and(|process| {
                let words = remote_memory::read_strings(call.thread, call.arguments[1], MAX_ARGUMENTS);
                let request = Request::CommandBegins { argv: words.iter().map(text::from_os).collect() };
                self.waiting.try_send((call, request, process)).is_ok()
            });
        if !is_queued {
            self.listener.answer(&call, Answer::Continue);
        }
    }
}
