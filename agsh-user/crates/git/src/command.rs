//! Runs git's plumbing commands on a repository that a run may have tampered with.

use std::io::{Read as _, Write as _};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt as _;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use agsh_base::error::{Context as _, Error, Result};
use agsh_policy::Repository;
use agsh_sys::command;
use nix::unistd::{geteuid, getuid};

/// The timeout for each read from git and each write to it. A run can block git forever by replacing a ref with a FIFO.
const IO_TIMEOUT: Duration = Duration::from_secs(30);
/// The limit on a command's output. It holds the ids of over a million commits.
const MAX_OUTPUT_BYTES: u64 = 128 << 20;
/// These settings and variables keep git from starting a program, contacting a server, or trusting a run's claims about
/// a commit's parents.
const SETTINGS: [&str; 4] =
    ["core.commitGraph=false", "core.fsmonitor=false", "core.hooksPath=/dev/null", "protocol.allow=never"];
const VARIABLES: [(&str, &str); 5] = [
    ("GIT_CONFIG_NOSYSTEM", "1"),
    ("GIT_CONFIG_GLOBAL", "/dev/null"),
    ("GIT_NO_LAZY_FETCH", "1"),
    ("GIT_NO_REPLACE_OBJECTS", "1"),
    // Before 2.34, git would not list a ref whose object is missing.
    ("GIT_REF_PARANOIA", "1"),
];

pub struct Git {
    pub program: PathBuf,
    pub repository: Repository,
}

/// A running git process, whose stdin and stdout are both connected to `socket`. Dropping this kills the process.
pub struct Process {
    pub socket: UnixStream,
    child: Child,
}

impl Drop for Process {
    fn drop(&mut self) {
        // Check before killing. In a worker another thread reaps children, so the pid may already have been reused.
        if let Ok(None) = self.child.try_wait() {
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}

impl Git {
    /// Finds a git executable that root owns, as well as all its parent directories. `PATH` often includes project
    /// directories, where a run could plant its own git.
    pub fn installed(repository: &Repository) -> Option<Self> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let directories =
            ["/usr/local/bin", "/usr/bin"].map(PathBuf::from).into_iter().chain(std::env::split_paths(&path));
        let is_root_owned = |program: &PathBuf| {
            program.is_file() && program.ancestors().all(|part| part.metadata().is_ok_and(|status| status.uid() == 0))
        };
        let program =
            directories.filter_map(|directory| directory.join("git").canonicalize().ok()).find(is_root_owned)?;
        Some(Self { program, repository: repository.clone() })
    }

    pub fn start(&self, arguments: &[&str]) -> Result<Process> {
        let Repository { work_tree, own_dir, .. } = &self.repository;
        let start = || -> std::io::Result<Process> {
            let (socket, other_end) = UnixStream::pair()?;
            socket.set_read_timeout(Some(IO_TIMEOUT))?;
            socket.set_write_timeout(Some(IO_TIMEOUT))?;
            let mut command = Command::new(&self.program);
            command.env_clear().envs(VARIABLES).env("GIT_DIR", own_dir).env("GIT_WORK_TREE", work_tree);
            command.args(SETTINGS.iter().flat_map(|setting| ["-c", setting])).args(arguments).current_dir(work_tree);
            command.stdin(OwnedFd::from(other_end.try_clone()?)).stdout(OwnedFd::from(other_end)).stderr(Stdio::null());
            if getuid().is_root() {
                act_as_the_user(&mut command, own_dir)?;
            }
            command::use_execveat(&mut command)?;
            Ok(Process { socket, child: command.spawn()? })
        };
        start().context(format_args!("cannot start {}", self.program.display()))
    }

    /// Runs a command with `input`, and returns the lines that it prints.
    pub fn lines(&self, arguments: &[&str], input: &str) -> Result<Vec<String>> {
        let context = format!("cannot run `git {}` in {}", arguments[0], self.repository.work_tree.display());
        let mut process = self.start(arguments)?;
        let mut output = Vec::new();
        let read = std::thread::scope(|scope| {
            // Write errors are ignored. If git stops reading, its exit status gives the reason.
            let feed = || {
                (&process.socket).write_all(input.as_bytes()).and_then(|()| process.socket.shutdown(Shutdown::Write))
            };
            std::thread::Builder::new().spawn_scoped(scope, feed)?;
            (&process.socket).take(MAX_OUTPUT_BYTES).read_to_end(&mut output)
        });
        if read.context(&context)? as u64 == MAX_OUTPUT_BYTES {
            return Err(Error::new(format!("{context}: it printed over {} MiB", MAX_OUTPUT_BYTES >> 20)));
        }
        let status = process.child.wait().context(&context)?;
        if !status.success() {
            return Err(Error::new(format!("{context}: {status}")));
        }
        Ok(String::from_utf8_lossy(&output).lines().map(Into::into).collect())
    }
}

/// Makes `command` drop root. It runs as the effective user if that is not root, and otherwise as the repository's
/// owner.
fn act_as_the_user(command: &mut Command, git_dir: &Path) -> std::io::Result<()> {
    if geteuid().is_root() {
        let owner = git_dir.metadata()?;
        command::drop_root(command, owner.uid().into(), owner.gid().into());
    } else {
        command::drop_root(command, geteuid(), nix::unistd::getegid());
    }
    Ok(())
}
