//! Starts programs in the run, and reaps them and every orphan.

use std::collections::HashMap;
use std::ffi::{CString, OsStr, OsString};
use std::io::{PipeWriter, Write as _};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use agsh_common::rights::Rights;
use nix::dir::Dir;
use nix::errno::Errno;
use nix::unistd::{AccessFlags, Pid, access};

use super::gate::{Gate, Refused};
use super::messages::{EXIT_FAILED, EXIT_NOT_ALLOWED, EXIT_NOT_FOUND};
use super::sweep::Sweep;
use crate::enforcer::messages::RunId;
use crate::error::{Doing as _, Result, lock};
use crate::home::RUN_VARIABLE;
use crate::policy::Judge;
use crate::sys::process::reap_any;
use crate::sys::spawn::{NotStarted, Place, Spawn};
use crate::text;

/// What a worker of the Landlock tier needs, to do itself what the kernel does in the bpf tier.
pub struct Duties {
    pub judge: Judge,
    pub temporary: PathBuf,
    /// `/proc`, which the manifest need not grant.
    pub processes: Dir,
    /// A Landlock ruleset for each program that the worker starts.
    pub child_domain: Option<OwnedFd>,
}

pub struct Children {
    pub gate: Gate,
    domain: Option<OwnedFd>,
    sweep: Mutex<Option<Sweep>>,
    env: Vec<CString>,
    path: OsString,
    /// Where to write the exit code of each child that a job is waiting for.
    awaited: Mutex<HashMap<Pid, PipeWriter>>,
}

/// Ends every process of the run when it is dropped, unless the kernel will.
pub struct EndOnDrop<'a>(&'a Children);

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(sweep) = lock(&self.0.sweep).take() {
            // Never released, so that no job starts another child.
            std::mem::forget(lock(&self.0.awaited));
            sweep.run();
        }
    }
}

pub struct Command<'a> {
    pub argv: &'a [OsString],
    pub cwd: &'a Path,
    pub stdio: [BorrowedFd<'a>; 3],
    pub place: Place<'a>,
}

pub struct StartFailure {
    pub message: String,
    pub exit_code: u8,
    /// If permission to execute was refused: the child that tried, if one did, and the program.
    pub refused: Option<(Option<Pid>, PathBuf)>,
}

pub enum Status {
    /// As a shell gives it: 128 plus the number, for a signal.
    Ended(i32),
    Stopped,
}

impl Children {
    pub fn new(run: RunId, env: &[(OsString, OsString)], duties: Option<Duties>) -> Result<Self> {
        let path = env.iter().find(|(name, _)| name == "PATH").map(|(_, value)| value.clone()).unwrap_or_default();
        let own = (RUN_VARIABLE.into(), run.to_string().into());
        let pair =
            |(name, value): &(OsString, OsString)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat());
        let env = env.iter().chain([&own]).map(pair).collect::<Result<_, _>>().doing("set the run's environment")?;
        let (gate, domain, sweep) = match duties {
            Some(Duties { judge, temporary, processes, child_domain }) => {
                (Gate::new(judge, temporary.clone()), child_domain, Some(Sweep { processes, temporary }))
            }
            None => Default::default(),
        };
        Ok(Self { gate, domain, sweep: Mutex::new(sweep), env, path, awaited: Mutex::default() })
    }

    pub fn end_on_drop(&self) -> EndOnDrop<'_> {
        EndOnDrop(self)
    }

    fn find(&self, name: &OsStr, cwd: &Path) -> Option<PathBuf> {
        if name.as_bytes().contains(&b'/') {
            return Some(cwd.join(name));
        }
        let mut candidates = std::env::split_paths(&self.path).map(|directory| cwd.join(directory).join(name));
        candidates.find(|program| program.is_file() && access(program, AccessFlags::X_OK).is_ok())
    }

    /// Starts a program. If `awaited` is given, its exit code is written there as one byte.
    pub fn start(&self, command: &Command<'_>, awaited: Option<PipeWriter>) -> Result<Pid, StartFailure> {
        let name = command.argv.first().map_or(OsStr::new(""), OsString::as_os_str);
        let failure = |exit_code, cause: &dyn std::fmt::Display| StartFailure {
            message: format!("cannot run {}: {cause}", text::from_os(name)),
            exit_code,
            refused: None,
        };
        let program = self.find(name, command.cwd);
        let program = program
            .ok_or_else(|| failure(EXIT_NOT_FOUND, &format_args!("not found in {}", text::from_os(&self.path))))?;
        let c_string = |text: &OsStr| {
            CString::new(text.as_bytes()).map_err(|_| failure(EXIT_FAILED, &"an argument has a NUL byte"))
        };
        // Any other failure is left for exec to meet, and to name.
        if let Err(error) = self.gate.existing(&program, Rights::EXEC)
            && let Some(refused) = Refused::within(&error)
        {
            return Err(StartFailure {
                refused: Some((None, refused.path.clone())),
                ..failure(EXIT_NOT_ALLOWED, refused)
            });
        }
        let spawn = Spawn {
            program: &c_string(program.as_os_str())?,
            argv: &command.argv.iter().map(|word| c_string(word)).collect::<Result<Vec<_>, _>>()?,
            env: &self.env,
            stdio: command.stdio,
            cwd: &c_string(command.cwd.as_os_str())?,
            place: command.place,
        };
        // Held over the fork, so that the child cannot be reaped before it is listed.
        let mut listed = lock(&self.awaited);
        let child =
            spawn.start_within(self.domain.as_ref().map(AsFd::as_fd)).map_err(|error| failure(EXIT_FAILED, &error))?;
        let pid = child.pid;
        listed.extend(awaited.map(|writer| (pid, writer)));
        drop(listed);
        child.started().map(|()| pid).map_err(|reason| match reason {
            NotStarted::Prepare(errno) => failure(EXIT_FAILED, &errno.desc()),
            NotStarted::Directory(errno) => {
                failure(EXIT_FAILED, &format_args!("cannot enter {}: {}", text::from_os(command.cwd), errno.desc()))
            }
            NotStarted::Exec(errno @ (Errno::ENOENT | Errno::ENOTDIR)) => failure(EXIT_NOT_FOUND, &errno.desc()),
            NotStarted::Exec(errno) => StartFailure {
                refused: (errno == Errno::EACCES).then_some((Some(pid), program)),
                ..failure(EXIT_NOT_ALLOWED, &errno.desc())
            },
        })
    }

    /// Reaps every child that has ended, and returns what became of `command`.
    pub fn reap(&self, command: Option<Pid>) -> Option<Status> {
        let mut awaited = lock(&self.awaited);
        let mut news = None;
        while let Ok(Some((pid, raw))) = reap_any() {
            let status = match () {
                () if libc::WIFSTOPPED(raw) => Status::Stopped,
                () if libc::WIFSIGNALED(raw) => Status::Ended(128 + libc::WTERMSIG(raw)),
                () => Status::Ended(libc::WEXITSTATUS(raw)),
            };
            if let Status::Ended(code) = status
                && let Some(mut job) = awaited.remove(&pid)
            {
                let _ = job.write_all(&[u8::try_from(code).unwrap_or(u8::MAX)]);
            }
            if Some(pid) == command {
                news = Some(status);
            }
        }
        news
    }
}
