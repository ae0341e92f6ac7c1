//! Starts programs in the run, and reaps them and any orphaned processes.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use agsh_base::exit_code::{EXIT_FAILED, EXIT_NOT_ALLOWED, EXIT_NOT_FOUND};
use agsh_base::home::RUN_VARIABLE;
use agsh_base::sync::lock;
use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_ipc::run::RunId;
use agsh_policy::Invocation;
use agsh_sandbox::LandlockHandles;
use agsh_sys::process::{exit_code, reap_any};
use agsh_sys::spawn::{NotStarted, Place, Spawn};
use agsh_sys::usage::{self, DescendantMeter};
use nix::dir::Dir;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{AccessFlags, Pid, access, gettid};

use crate::cleanup::Cleanup;
use crate::environment::Environment;
use crate::path_check::{PathCheck, Refused};
use crate::programs::{Admission, Programs};

pub(crate) struct Children {
    pub path_check: PathCheck,
    pub environment: Environment,
    pub programs: Arc<Programs>,
    /// An open handle on `/proc`, so that the worker can list processes even if the manifest does not grant `/proc`.
    pub processes: Mutex<Dir>,
    /// In the Landlock tier, the ruleset that each started program is restricted by.
    domain: Option<OwnedFd>,
    /// The run's temporary directory. Set only in the Landlock tier, where the worker must clean up after the run.
    cleanup_directory: Option<PathBuf>,
    /// Held during each fork, so that the cleanup can block further forks.
    fork_lock: Mutex<()>,
}

/// When dropped, kills the run's processes. In the Landlock tier it also empties the run's temporary directory.
pub(crate) struct CleanupOnDrop<'a>(&'a Children);

impl Drop for CleanupOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(temporary) = &self.0.cleanup_directory {
            // Never released, so that no job starts another child.
            std::mem::forget(lock(&self.0.fork_lock));
            Cleanup { processes: &self.0.processes, temporary }.run();
        } else if Pid::this().as_raw() == 1 {
            // The kernel would kill all in the run's PID namespace too, but only after closing the seccomp listener. An
            // `execve` that waits for the listener would then fail, and its process would have time to print that.
            let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
        }
    }
}

pub(crate) struct Command<'a> {
    pub argv: &'a [OsString],
    pub cwd: &'a Path,
    /// Variables for this command alone.
    pub env: &'a BTreeMap<String, String>,
    pub stdio: [BorrowedFd<'a>; 3],
    pub place: Place<'a>,
    /// Called now and then while the command waits for a person. It returns whether to go on waiting.
    pub while_held: &'a dyn Fn() -> bool,
}

pub(crate) struct StartFailure {
    pub message: String,
    pub exit_code: u8,
    /// Set if permission to execute was denied: the child that called exec, if one was forked, and the program's path.
    pub refused: Option<(Option<Pid>, PathBuf)>,
    /// The program or working directory, if it does not exist.
    pub missing: Option<PathBuf>,
}

pub(crate) enum Status {
    /// The exit code in the shell's convention, where death by a signal is 128 plus the signal's number.
    Ended(i32),
    Stopped,
}

impl Children {
    pub(crate) fn new(
        run: RunId,
        env: &[(OsString, OsString)],
        processes: Dir,
        programs: Arc<Programs>,
        landlock_handles: Option<LandlockHandles>,
    ) -> Self {
        let environment = Environment::new(env.iter().cloned().chain([(RUN_VARIABLE.into(), run.to_string().into())]));
        let (path_check, domain, cleanup_directory) = match landlock_handles {
            Some(LandlockHandles { evaluator, temporary, child_domain }) => {
                (PathCheck::new(evaluator, temporary.clone()), child_domain, Some(temporary))
            }
            None => (PathCheck::default(), None, None),
        };
        Self {
            path_check,
            environment,
            programs,
            processes: Mutex::new(processes),
            domain,
            cleanup_directory,
            fork_lock: Mutex::default(),
        }
    }

    pub(crate) fn cleanup_on_drop(&self) -> CleanupOnDrop<'_> {
        CleanupOnDrop(self)
    }

    /// Returns the bytes of memory that the worker's descendants hold, counting each shared page once.
    pub(crate) fn memory(&self) -> Option<u64> {
        let listed = usage::list(&mut lock(&self.processes));
        Some(DescendantMeter::of(Pid::this().as_raw()).measure(&listed, Some(0))?.memory)
    }

    /// Looks `name` up in the command's `PATH`, unless it contains a slash.
    fn find(&self, name: &OsStr, command: &Command<'_>) -> Option<PathBuf> {
        let cwd = command.cwd;
        if name.as_bytes().contains(&b'/') {
            return Some(cwd.join(name));
        }
        let path = self.environment.path(command.env);
        let mut files = std::env::split_paths(&path).map(|directory| cwd.join(directory).join(name));
        files.find(|file| is_program(file) || self.is_denied_program(file))
    }

    /// Whether `file` is an executable that the manifest denies. The Landlock tier's mounts make `access` fail on such
    /// a file, but the `PATH` lookup must report the denial instead of skipping to the next directory.
    fn is_denied_program(&self, file: &Path) -> bool {
        file.metadata().is_ok_and(|found| found.is_file() && found.mode() & 0o111 != 0)
            && self
                .path_check
                .check_existing(file, Rights::EXEC)
                .is_err_and(|error| Refused::from_io_error(&error).is_some())
    }

    /// Applies the rules for programs to a command, and takes from `env` what they drop.
    fn admit(&self, program: &Path, command: &Command<'_>, env: &mut Vec<CString>) -> Result<Admission<'_>, String> {
        let invocation = Invocation {
            program: program.as_os_str().as_bytes(),
            argv: &command.argv.iter().map(|word| word.as_bytes().into()).collect::<Vec<_>>(),
            variables: &env.iter().map(|variable| variable.as_bytes().into()).collect::<Vec<_>>(),
            cwd: &|| command.cwd.canonicalize().ok(),
        };
        let admission = self.programs.admit(&invocation, command.while_held)?;
        env.retain(|variable| !admission.drops_secrets || !Programs::is_secret(variable.as_bytes()));
        Ok(admission)
    }

    /// Starts `command`, and returns the pid of the worker's new child, which is the program or its subreaper.
    pub(crate) fn start(&self, command: &Command<'_>) -> Result<Pid, StartFailure> {
        let name = command.argv.first().map_or(OsStr::new(""), OsString::as_os_str);
        let failure = |exit_code, cause: &dyn std::fmt::Display| StartFailure {
            message: format!("cannot run {}: {cause}", text::from_os(name)),
            exit_code,
            refused: None,
            missing: None,
        };
        let program = self.find(name, command);
        // The message is logged, so it must not include the value of PATH.
        let hint =
            if name.as_bytes().contains(&b' ') { "; no shell splits it, so give each word by itself" } else { "" };
        let program =
            program.ok_or_else(|| failure(EXIT_NOT_FOUND, &format_args!("not found in the run's PATH{hint}")))?;
        let c_string = |text: &OsStr| {
            CString::new(text.as_bytes()).map_err(|_| failure(EXIT_FAILED, &"an argument has a NUL byte"))
        };
        // Only a denial is reported here. exec will hit any other error itself, and report it more precisely.
        if let Err(error) = self.path_check.check_existing(&program, Rights::EXEC)
            && let Some(refused) = Refused::from_io_error(&error)
        {
            return Err(StartFailure {
                refused: Some((None, refused.path.clone())),
                ..failure(EXIT_NOT_ALLOWED, refused)
            });
        }
        let env = self.environment.for_exec(command.env);
        let mut env = env.map_err(|_| failure(EXIT_FAILED, &"a variable has a NUL byte"))?;
        let admission = self.admit(&program, command, &mut env).map_err(|rule| StartFailure {
            refused: Some((Some(gettid()), program.clone())),
            ..failure(EXIT_NOT_ALLOWED, &rule)
        })?;
        let spawn = Spawn {
            program: &c_string(program.as_os_str())?,
            argv: &command.argv.iter().map(|word| c_string(word)).collect::<Result<Vec<_>, _>>()?,
            env: &env,
            stdio: command.stdio,
            cwd: &c_string(command.cwd.as_os_str())?,
            place: command.place,
        };
        let fork_lock = lock(&self.fork_lock);
        let child = spawn
            .start_in_domain(self.domain.as_ref().map(AsFd::as_fd), admission.tag)
            .map_err(|error| failure(EXIT_FAILED, &error))?;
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
            // The path check allowed the program, and the Landlock tier has no event that says what the kernel denied.
            NotStarted::Exec(Errno::EACCES) if !self.path_check.is_disabled() && is_program(&program) => {
                let cause = "Permission denied, though the manifest allows it; its loader (see the role `base`), or \
                    the interpreter that its first line names, may need a grant too";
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

/// Reaps every child that has exited. Returns the new status of `command`, if it has exited or stopped.
pub(crate) fn reap(command: Option<Pid>) -> Option<Status> {
    let mut command_status = None;
    while let Ok(Some((pid, status))) = reap_any() {
        if Some(pid) == command {
            command_status = Some(exit_code(status).map_or(Status::Stopped, |code| Status::Ended(code.into())));
        }
    }
    command_status
}
