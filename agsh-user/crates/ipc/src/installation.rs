//! Opens agsh's binaries, and checks that they are of one build and safe for root to execute.
//!
//! The enforcer opens them once, at its start, and executes them by descriptor. So the file that runs is the file that
//! was checked, and the enforcer goes on starting helpers of its own build while an upgrade replaces the files.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::AsRawFd as _;
use std::os::unix::fs::{MetadataExt as _, OpenOptionsExt as _};
use std::path::Path;

use agsh_base::binary::Binary;
use agsh_base::error::{Context as _, Error, Result};
use agsh_sys::build_id;

use crate::check::Check;

const FIX: &str = "install agsh, agshd, agsh-broker and agsh-worker from one build into one directory";
const OWN_FILE: &str = "/proc/self/exe";

/// An open descriptor of each binary, all of which have passed the checks.
pub struct Installation {
    files: Vec<(Binary, File)>,
}

impl Installation {
    pub fn open() -> Result<Self> {
        Self::open_all().map_err(|problem| Error::new(format!("{problem}; {FIX}")))
    }

    /// Runs the same checks as [`Self::open`], and returns a line for `agsh doctor` if one fails.
    pub fn failed_check() -> Option<Check> {
        Self::open_all().err().map(|problem| Check::failed("binaries", problem.to_string(), FIX))
    }

    /// Returns a path by which this process, or a fork of it, executes the file that was checked. The path is valid
    /// for as long as `self` lives.
    pub fn program(&self, binary: Binary) -> String {
        let found = self.files.iter().find(|(known, _)| *known == binary);
        let (_, file) = found.expect("every binary is opened");
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }

    /// Opens and checks every binary. The error names all those that fail, and not only the first.
    fn open_all() -> Result<Self> {
        let own_file = File::open(OWN_FILE).context(format_args!("cannot open {OWN_FILE}"))?;
        let own_access = Access::of(&own_file).context(format_args!("cannot read {OWN_FILE}"))?;
        let build_id = build_id::read(&own_file).ok_or_else(|| Error::new("this binary has no build id"))?;
        let mut files = Vec::new();
        let mut problems = Vec::new();
        for binary in Binary::ALL {
            let path = binary.path().context(format_args!("cannot find {binary}"))?;
            match open_matching(&path, own_access, &build_id) {
                Ok(file) => files.push((binary, file)),
                Err(problem) => problems.push(problem.to_string()),
            }
        }
        if !problems.is_empty() {
            return Err(Error::new(problems.join("; ")));
        }
        Ok(Self { files })
    }
}

/// Opens the binary at `path`, and checks it against the owner, mode and build id of the running binary.
fn open_matching(path: &Path, own_access: Access, build_id: &str) -> Result<File> {
    let name = path.display();
    // The file's type is not known yet. These flags keep a FIFO from blocking the open, and a terminal from becoming
    // the controlling one.
    let file = match File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Err(Error::new(format!("{name} is missing"))),
        opened => opened.context(format_args!("cannot open {name}"))?,
    };
    let access = Access::of(&file).context(format_args!("cannot read {name}"))?;
    if let Some(problem) = access.problem(own_access) {
        return Err(Error::new(format!("{name} {problem}")));
    }
    match build_id::read(&file) {
        Some(found) if found == build_id => Ok(file),
        Some(found) => {
            Err(Error::new(format!("{name} is of build {found}, and the running binary of build {build_id}")))
        }
        None => Err(Error::new(format!("{name} is not of this build of agsh: it has no build id"))),
    }
}

/// A file's owner, group, type and permissions.
#[derive(Clone, Copy)]
struct Access {
    uid: u32,
    gid: u32,
    mode: u32,
}

impl Access {
    fn of(file: &File) -> std::io::Result<Self> {
        let status = file.metadata()?;
        Ok(Self { uid: status.uid(), gid: status.gid(), mode: status.mode() })
    }

    /// Returns the gid of the group that may write the file, if there is one.
    fn writing_group(self) -> Option<u32> {
        if self.mode & libc::S_IWGRP == 0 { None } else { Some(self.gid) }
    }

    /// Says why root must not execute this file, if there is a reason. Whoever can write the file must also be able
    /// to write the `running` binary, or executing it would give them root.
    fn problem(self, running: Self) -> Option<String> {
        if self.mode & libc::S_IFMT != libc::S_IFREG || self.mode & 0o111 == 0 {
            return Some("is not an executable file".into());
        }
        if self.uid != running.uid {
            return Some(format!("belongs to uid {}, and the running binary to uid {}", self.uid, running.uid));
        }
        if self.mode & libc::S_IWOTH != 0 {
            return Some("can be written by every user".into());
        }
        // A build under umask 002 leaves every binary writable by one group, which is accepted.
        if let Some(gid) = self.writing_group()
            && running.writing_group() != Some(gid)
        {
            return Some(format!("can be written by group {gid}, which cannot write the running binary"));
        }
        // The broker changes its user before the exec, and such a bit would give it root's back.
        if self.mode & (libc::S_ISUID | libc::S_ISGID) != 0 {
            return Some("is set-user-ID or set-group-ID".into());
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(uid: u32, gid: u32, permissions: u32) -> Access {
        Access { uid, gid, mode: libc::S_IFREG | permissions }
    }

    #[test]
    fn a_binary_is_refused_if_it_has_a_writer_that_the_running_binary_lacks() {
        let running = file(0, 0, 0o755);
        assert_eq!(file(0, 50, 0o755).problem(running), None);
        for (access, problem) in [
            (file(1000, 0, 0o755), "belongs to uid 1000"),
            (file(0, 0, 0o757), "every user"),
            (file(0, 0, 0o775), "group 0"),
        ] {
            assert!(access.problem(running).unwrap().contains(problem), "{problem}");
        }
    }

    #[test]
    fn a_group_may_write_a_binary_only_if_it_may_write_the_running_one() {
        let running = file(1000, 1000, 0o775);
        assert_eq!(running.problem(running), None);
        assert!(file(1000, 50, 0o775).problem(running).unwrap().contains("group 50"));
    }

    #[test]
    fn only_a_plain_executable_file_is_accepted() {
        let running = file(0, 0, 0o755);
        let fifo = Access { mode: libc::S_IFIFO | 0o755, ..running };
        for access in [fifo, file(0, 0, 0o644), file(0, 0, 0o4755), file(0, 0, 0o2755)] {
            assert!(access.problem(running).is_some(), "{:o}", access.mode);
        }
    }
}
