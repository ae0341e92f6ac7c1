//! Finds the process of the run that has made a connection to the gateway.

use std::os::fd::AsFd as _;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::{fs, io};

use agsh_jobs::details::SocketHolder;
use agsh_jobs::job::{Done, Reply};
use agsh_sys::process::PidFd;
use agsh_sys::stat::Stat;
use agsh_sys::wire;
use nix::unistd::{Pid, getsid};

use crate::commands::Commands;

/// The most directory entries that one search reads. A connection waits for it.
const MAX_ENTRIES: usize = 20_000;
const MAX_DEPTH: usize = 64;

enum Wanted {
    /// The process with a descriptor that has this link in `/proc`.
    Holder(PathBuf),
    Process(Pid),
}

struct Search {
    wanted: Wanted,
    entries_left: usize,
    /// The process that is being looked at, after its ancestors below the worker.
    lineage: Vec<Pid>,
    /// Once the search is over, the worker's thread that started the first of `lineage`.
    thread: u32,
}

impl Search {
    fn entries(&mut self, directory: String) -> Vec<PathBuf> {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten().take(self.entries_left);
        let paths: Vec<_> = entries.map(|entry| entry.path()).collect();
        self.entries_left -= paths.len();
        paths
    }

    /// Looks at the descendants of `parent`, newest and deepest first. A parent that shares a socket with its child has
    /// mostly opened it for that child.
    fn finds_beneath(&mut self, parent: Pid) -> bool {
        let threads = self.entries(format!("/proc/{parent}/task"));
        for thread in threads.iter().rev() {
            let children = fs::read_to_string(thread.join("children")).unwrap_or_default();
            for child in children.split_whitespace().rev().filter_map(|pid| pid.parse().ok()).map(Pid::from_raw) {
                self.lineage.push(child);
                if self.lineage.len() < MAX_DEPTH && (self.finds_beneath(child) || self.is_wanted(child)) {
                    self.thread = thread.file_name().and_then(|name| name.to_str()?.parse().ok()).unwrap_or(0);
                    return true;
                }
                self.lineage.pop();
            }
        }
        false
    }

    fn is_wanted(&mut self, pid: Pid) -> bool {
        let link = match &self.wanted {
            Wanted::Process(wanted) => return pid == *wanted,
            Wanted::Holder(link) => link.clone(),
        };
        let fds = self.entries(format!("/proc/{pid}/fd"));
        fds.iter().rev().any(|fd| fs::read_link(fd).is_ok_and(|target| target == link))
    }
}

/// Describes a process. With it come a pidfd of it and, if it belongs to a command that the run's own command started,
/// a pidfd of that.
fn search(commands: &Commands, wanted: Wanted) -> Option<(SocketHolder, Vec<PidFd>)> {
    let mut search = Search { wanted, entries_left: MAX_ENTRIES, lineage: Vec::new(), thread: 0 };
    if !commands.may_read_proc() || !search.finds_beneath(Pid::this()) {
        return None;
    }
    let (&top, &pid) = search.lineage.first().zip(search.lineage.last())?;
    let mut fds = vec![PidFd::open(pid).ok()?];
    fds.extend(commands.command_of(&search.lineage).and_then(|command| PidFd::open(command).ok()));
    let origin = getsid(Some(top)).map_or(0, |session| session.as_raw().cast_unsigned());
    Some((SocketHolder { name: Stat::read(pid.as_raw()).ok()?.name, origin, thread: search.thread }, fds))
}

pub(crate) fn describe(commands: &Commands, pid: Pid) -> Option<(SocketHolder, Vec<PidFd>)> {
    search(commands, Wanted::Process(pid))
}

/// Answers [`agsh_jobs::job::Job::FindSocket`].
pub(crate) fn find(commands: &Commands, broker: &UnixStream, inode: u64) -> io::Result<()> {
    let (holder, fds) = search(commands, Wanted::Holder(format!("socket:[{inode}]").into())).unzip();
    let fds: Vec<_> = fds.iter().flatten().map(PidFd::as_fd).collect();
    wire::send_with(broker, &Reply::Done(Done { origin: 0, result: Ok(holder) }), &fds)
}
