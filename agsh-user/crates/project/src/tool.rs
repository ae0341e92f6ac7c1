//! Runs one of the user's own programs, outside the sandbox, to ask it for its settings.
//!
//! Nothing that a run can write may decide what is executed or what it answers. So the program is never one in the
//! workspace, it starts in `/`, and it gets no variable that mentions the workspace.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{Read as _, Seek as _, Write as _};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use agsh_base::text;
use anyhow::{Context as _, bail};

use crate::installation::Search;
use crate::outside;
use crate::project::Project;

/// Enough for Maven to start on an emulated processor.
const TIMEOUT: Duration = Duration::from_mins(3);
/// Waiting for `SIGCHLD` would need a handler, which the caller keeps for the run.
const POLL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_OUTPUT_BYTES: u64 = 16 << 20;

pub(crate) struct Tool {
    pub program: PathBuf,
    pub variables: BTreeMap<String, String>,
}

pub(crate) struct Answer {
    pub status: ExitStatus,
    pub output: Vec<u8>,
    pub errors: Vec<u8>,
}

impl Tool {
    /// Returns the first of `names` that is in the user's `PATH`.
    pub(crate) fn find(project: &Project, names: &[&str]) -> Option<Self> {
        // The workspace then holds the user's programs and settings.
        if project.home.starts_with(&project.workspace) {
            return None;
        }
        let search = Search::of(project);
        let directories = search.outside_workspace().filter(|it| !outside::is_of_a_repository(it, &project.home));
        let path = text::from_os(std::env::join_paths(directories).ok()?);
        let search = Search { path: &path, ..search };
        let is_outside = |file: &PathBuf| project.resolve_own(file).is_some();
        let program = names.iter().filter_map(|name| search.which(name)).find(is_outside)?;
        let mut variables = project.variables_outside_workspace();
        variables.insert("PATH".into(), path);
        Some(Self { program, variables })
    }

    pub(crate) fn with(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.insert(name.into(), text::from_os(value.as_ref()));
        self
    }

    /// Returns what the program prints, if it succeeds. No error has any of its output, which may hold a token.
    pub(crate) fn output(&self, arguments: &[&str]) -> anyhow::Result<String> {
        let answer = self.run(arguments, "")?;
        if !answer.status.success() {
            bail!("`{} {}` failed", self.program.display(), arguments.join(" "));
        }
        Ok(String::from_utf8_lossy(&answer.output).into_owned())
    }

    pub(crate) fn run(&self, arguments: &[&str], input: &str) -> anyhow::Result<Answer> {
        // These files are in memory. Unlike a pipe, they keep nobody waiting for a daemon that the program starts.
        let file = || nix::sys::memfd::memfd_create(c"agsh", nix::sys::memfd::MFdFlags::MFD_CLOEXEC);
        let [mut stdin, stdout, stderr] = [file()?, file()?, file()?].map(std::fs::File::from);
        stdin.write_all(input.as_bytes())?;
        stdin.rewind()?;
        let mut command = Command::new(&self.program);
        command.args(arguments).env_clear().envs(&self.variables).current_dir("/");
        command.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        agsh_sys::command::start_fresh(&mut command, true);
        let mut child = command.spawn().with_context(|| format!("cannot start {}", self.program.display()))?;
        let deadline = Instant::now() + TIMEOUT;
        let status = loop {
            if let Some(status) = child.try_wait()? {
                break status;
            }
            if Instant::now() > deadline {
                child.kill()?;
                child.wait()?;
                bail!("{} did not answer in {} s", self.program.display(), TIMEOUT.as_secs());
            }
            std::thread::sleep(POLL_INTERVAL);
        };
        let read = |mut file: std::fs::File| {
            let mut bytes = Vec::new();
            file.rewind()?;
            file.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
            std::io::Result::Ok(bytes)
        };
        Ok(Answer { status, output: read(stdout)?, errors: read(stderr)? })
    }
}
