//! Running other programs, with errors that name them.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{self, BufRead as _, BufReader, Read, Write as _};
use std::os::unix::fs::MetadataExt as _;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::{env, fs};

use anyhow::{Context as _, Result, ensure};

/// Where Debian keeps programs, and so where any user of a guest finds them.
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Tells the user what is about to take time.
pub fn progress(step: impl Display) {
    eprintln!("==> {step}");
}

/// A command that also finds what lies in `/usr/sbin`, which Debian leaves off a user's PATH.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    let mut path = env::var_os("PATH").unwrap_or_default();
    path.push(format!(":{SYSTEM_PATH}"));
    command.env("PATH", path);
    // `cargo run` describes xtask in these. A build script that watches one would rerun in a nested cargo.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            command.env_remove(name);
        }
    }
    command
}

/// A command that runs as root, by way of sudo where needed.
pub fn as_root(program: impl AsRef<OsStr>) -> Result<Command> {
    if is_root()? {
        return Ok(command(program));
    }
    let shown = program.as_ref().display();
    ensure!(is_on_path("sudo"), "this step needs root, and there is no sudo: install sudo, or run `{shown}` as root");
    let mut sudo = command("sudo");
    sudo.arg(program);
    Ok(sudo)
}

pub fn is_root() -> Result<bool> {
    Ok(fs::metadata("/proc/self").context("cannot read /proc/self")?.uid() == 0)
}

pub fn is_on_path(program: &str) -> bool {
    find(program, env::var_os("PATH").unwrap_or_default()).is_some()
}

pub fn find(program: &str, path: impl AsRef<OsStr>) -> Option<PathBuf> {
    env::split_paths(&path).map(|directory| directory.join(program)).find(|candidate| candidate.is_file())
}

/// Quotes a word for a POSIX shell.
pub fn quote(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    if !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:,+".contains(c)) {
        word.into_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Ways to run a command to its end.
pub trait Run {
    /// Runs it on this terminal, and fails if it does.
    fn run(&mut self) -> Result<()>;
    /// Returns what it printed, trimmed, and fails with its error output if it does.
    fn read(&mut self) -> Result<String>;
    /// Hands each line of its standard output to `each`.
    fn stream(&mut self, each: impl FnMut(&str)) -> Result<ExitStatus>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot start `{}`", describe(self)))?;
        ensure!(status.success(), "`{}` failed ({status})", describe(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.output().with_context(|| format!("cannot start `{}`", describe(self)))?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{}` failed ({}): {}", describe(self), output.status, errors.trim());
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    fn stream(&mut self, each: impl FnMut(&str)) -> Result<ExitStatus> {
        let child = self.stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot start `{}`", describe(self)))?;
        for_each_line(child.stdout.take().context("the child has no output")?, each)?;
        Ok(child.wait()?)
    }
}

/// Reads lines that need not be UTF-8.
pub fn for_each_line(source: impl Read, mut each: impl FnMut(&str)) -> io::Result<()> {
    BufReader::new(source).split(b'\n').try_for_each(|line| line.map(|line| each(&String::from_utf8_lossy(&line))))
}

/// Copies to standard output without waiting for the end of a line.
pub fn forward(source: &mut dyn Read) -> io::Result<()> {
    let mut buffer = [0; 8192];
    loop {
        let length = source.read(&mut buffer)?;
        if length == 0 {
            return Ok(());
        }
        io::stdout().write_all(&buffer[..length])?;
        io::stdout().flush()?;
    }
}

fn describe(command: &Command) -> String {
    std::iter::once(command.get_program()).chain(command.get_args()).map(quote).collect::<Vec<_>>().join(" ")
}

/// Does two things at once.
pub fn both<A: Send, B>(
    first: impl FnOnce() -> Result<A> + Send,
    second: impl FnOnce() -> Result<B>,
) -> Result<(A, B)> {
    std::thread::scope(|scope| {
        let (first, second) = (scope.spawn(first), second());
        Ok((first.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?, second?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_word_reaches_the_shell_unchanged() {
        for word in ["plain", "", "two words", "it's", "$HOME `id` \\ \"", "a\nb", "*", "~", "A=b", "é"] {
            let line = format!("printf '[%s]' {}", quote(word));
            assert_eq!(command("sh").args(["-c", &line]).read().unwrap(), format!("[{word}]"));
        }
    }

    #[test]
    fn a_failure_names_the_command_and_its_complaint() {
        let error = command("sh").args(["-c", "echo \"$0\" >&2; exit 3"]).read().unwrap_err().to_string();
        assert!(error.starts_with("`sh -c ") && error.ends_with("(exit status: 3): sh"), "{error}");
    }
}
