//! Starts programs in the run, and reaps them and every orphan.

use std::ffi::{CString, OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use agsh_base::exit_code::{EXIT_FAILED, EXIT_NOT_ALLOWED, EXIT_NOT_FOUND};
use agsh_base::home::RUN_VARIABLE;
use agsh_base::sync::lock;
use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_ipc::run::RunId;
use agsh_sandbox::LandlockDuties;
use agsh_sys::process::{exit_code, reap_any};
use agsh_sys::spawn::{NotStarted, Place, Spawn};
use nix::dir::Dir;
use nix::errno::Errno;
use nix::unistd::{AccessFlags, Pid, access};

use crate::cleanup::Cleanup;
use crate::environment::Environment;
use crate::path_check::{PathCheck, Refused};

pub(crate) struct Children {
    pub path_check: PathCheck,
    pub environment: Environment,
    /// `/proc`, which the manifest need not grant.
    pub processes: Mutex<Dir>,
    domain: Option<OwnedFd>,
    /// The run's temporary directory, in the tier where the worker has to clear the run away.
    cleanup_directory: Option<PathBuf>,
    /// Held over each fork.
    fork_lock: Mutex<()>,
}

/// Ends every process of the run when it is dropped, unless the kernel will.
pub(crate) struct CleanupOnDrop<'a>(&'a Children);

impl Drop for CleanupOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(temporary) = &self.0.cleanup_directory {
            // Never released, so that no job starts another child.
            std::mem::forget(lock(&self.0.fork_lock));
            Cleanup { processes: &self.0.processes, temporary }.run();
        }
    }
}

pub(crate) struct Command<'a> {
    pub argv: &'a [OsString],
    pub cwd: &'a Path,
    pub stdio: [BorrowedFd<'a>; 3],
    pub place: Place<'a>,
}

pub(crate) struct StartFailure {
    pub message: String,
    pub exit_code: u8,
    /// If permission to execute was refused: the child that tried, if one did, and the program.
    pub refused: Option<(Option<Pid>, PathBuf)>,
    pub missing: Option<PathBuf>,
}

pub(crate) enum Status {
    /// As a shell gives it: 128 plus the number, for a signal.
    Ended(i32),
    Stopped,
}

impl Children {
    pub(crate) fn new(
        run: RunId,
        env: &[(OsString, OsString)],
        processes: Dir,
        duties: Option<LandlockDuties>,
    ) -> Self {
        let environment = Environment::new(env.iter().cloned().chain([(RUN_VARIABLE.into(), run.to_string().into())]));
        let (path_check, domain, cleanup_directory) = match duties {
            Some(LandlockDuties { evaluator, temporary, child_domain }) => {
                (PathCheck::new(evaluator, temporary.clone()), child_domain, Some(temporary))
            }
            None => Default::default(),
        };
        Self {
            path_check,
            environment,
            processes: Mutex::new(processes),
            domain,
            cleanup_directory,
            fork_lock: Mutex::default(),
        }
    }

    pub(crate) fn cleanup_on_drop(&self) -> CleanupOnDrop<'_> {
        CleanupOnDrop(self)
    }

    fn find(&self, name: &OsStr, cwd: &Path) -> Option<PathBuf> {
        if name.as_bytes().contains(&b'/') {
            return Some(cwd.join(name));
        }
        let path = self.environment.path();
        let mut files = std::env::split_paths(&path).map(|directory| cwd.join(directory).join(name));
        files.find(|file| is_program(file) || self.is_denied_program(file))
    }

    /// The Landlock tier's mounts make such a program fail `access`, and it should be refused and not passed over.
    fn is_denied_program(&self, file: &Path) -> bool {
        file.metadata().is_ok_and(|found| found.is_file() && found.mode() & 0o111 != 0)
            && self
                .path_check
                .check_existing(file, Rights::EXEC)
                .is_err_and(|error| Refused::from_io_error(&error).is_some())
    }

    /// Returns the id of the worker's new child, which is the program or its keeper.
    pub(crate) fn start(&self, command: &Command<'_>) -> Result<Pid, StartFailure> {
        let name = command.argv.first().map_or(OsStr::new(""), OsString::as_os_str);
        let failure = |exit_code, cause: &dyn std::fmt::Display| StartFailure {
            message: format!("cannot run {}: {cause}", text::from_os(name)),
            exit_code,
            refused: None,
            missing: None,
        };
        let program = self.find(name, command.cwd);
        // The value of PATH stays out of the message, which is logged.
        let hint =
            if name.as_bytes().contains(&b' ') { "; no shell splits it, so give each word by itself" } else { "" };
        let program =
            program.ok_or_else(|| failure(EXIT_NOT_FOUND, &format_args!("not found in the run's PATH{hint}")))?;
        let c_string = |text: &OsStr| {
            CString::new(text.as_bytes()).map_err(|_| failure(EXIT_FAILED, &"an argument has a NUL byte"))
        };
        // Any other failure is left for exec to meet, and to name.
        if let Err(error) = self.path_check.check_existing(&program, Rights::EXEC)
            && let Some(refused) = Refused::from_io_error(&error)
        {
            return Err(StartFailure {
                refused: Some((None, refused.path.clone())),
                ..failure(EXIT_NOT_ALLOWED, refused)
            });
        }
        let spawn = Spawn {
            program: &c_string(program.as_os_str())?,
            argv: &command.argv.iter().map(|word| c_string(word)).collect::<Result<Vec<_>, _>>()?,
            env: &self.environment.for_exec().map_err(|_| failure(EXIT_FAILED, &"a variable has a NUL byte"))?,
            stdio: command.stdio,
            cwd: &c_string(command.cwd.as_os_str())?,
            place: command.place,
        };
        let fork_lock = lock(&self.fork_lock);
        let child =
            spawn.start_within(self.domain.as_ref().map(AsFd::as_fd)).map_err(|error| failure(EXIT_FAILED, &error))?;
        let pid = child.pid;
        drop(fork_lock);
        child.started().map(|()| pid).map_err(|reason| match reason {
            NotStarted::Prepare(errno) => failure(EXIT_FAILED, &errno.desc()),
            NotStarted::Directory(errno) => StartFailure {
                missing: (errno == Errno::ENOENT).then(|| command.cwd.into()),
                ..failure(EXIT_FAILED, &format_args!("cannot enter {}: {}", text::from_os(command.cwd), errno.desc()))
            },
            NotStarted::Exec(Errno::ENOENT) if program.exists() => failure(
                EXIT_NOT_FOUND,
                &"it exists, but the interpreter that its first line names, or its loader, does not",
            ),
            NotStarted::Exec(errno @ (Errno::ENOENT | Errno::ENOTDIR)) => {
                StartFailure { missing: Some(program), ..failure(EXIT_NOT_FOUND, &errno.desc()) }
            }
            // The gate has let it by, and in its tier no event will say what the kernel denied.
            NotStarted::Exec(Errno::EACCES) if !self.path_check.is_disabled() && is_program(&program) => {
                let cause = "Permission denied, though the manifest allows it; its loader (see the role `base`), or the \
                    interpreter that its first line names, may need a grant too";
                StartFailure { refused: Some((Some(pid), program)), ..failure(EXIT_NOT_ALLOWED, &cause) }
            }
            NotStarted::Exec(errno) => StartFailure {
                refused: (errno == Errno::EACCES).then_some((Some(pid), program)),
                ..failure(EXIT_NOT_ALLOWED, &errno.desc())
            },
        })
    }
}

fn is_program(file: &Path) -> bool {
    file.is_file() && access(file, AccessFlags::X_OK).is_ok()
}

/// Reaps every child that has ended, and returns what became of `command`.
pub(crate) fn reap(command: Option<Pid>) -> Option<Status> {
    let mut command_status = None;
    while let Ok(Some((pid, status))) = reap_any() {
        if Some(pid) == command {
            command_status = Some(exit_code(status).map_or(Status::Stopped, |code| Status::Ended(code.into())));
        }
    }
    command_status
}
