//! Opens agsh's binaries, and checks that they belong together.
//!
//! The enforcer opens them once, at its start, and executes them by descriptor. So it goes on starting helpers of its
//! own build while an upgrade replaces the files.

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

/// Every binary, open and checked.
pub struct Installation {
    files: Vec<(Binary, File)>,
    build_id: String,
}

impl Installation {
    pub fn open() -> Result<Self> {
        Self::open_all().map_err(|problem| Error::new(format!("{problem}; {FIX}")))
    }

    /// The line of `agsh doctor`.
    pub fn check() -> Check {
        match Self::open_all() {
            Ok(installation) => Check::passed("binaries", format!("all are of build {}", installation.build_id)),
            Err(problem) => Check::failed("binaries", problem.to_string(), FIX),
        }
    }

    /// A path by which this process, or a fork of it, executes the file that was checked.
    pub fn program(&self, binary: Binary) -> String {
        let found = self.files.iter().find(|(known, _)| *known == binary);
        let (_, file) = found.expect("every binary is opened");
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }

    /// The error names every binary that is at fault.
    fn open_all() -> Result<Self> {
        let own_file = File::open(OWN_FILE).context(format_args!("cannot open {OWN_FILE}"))?;
        let owner = own_file.metadata().context(format_args!("cannot read {OWN_FILE}"))?.uid();
        let build_id = build_id::read(&own_file).ok_or_else(|| Error::new("this binary has no build id"))?;
        let mut files = Vec::new();
        let mut problems = Vec::new();
        for binary in Binary::ALL {
            match open_matching(&binary.path().context(format_args!("cannot find {binary}"))?, owner, &build_id) {
                Ok(file) => files.push((binary, file)),
                Err(problem) => problems.push(problem.to_string()),
            }
        }
        if problems.is_empty() { Ok(Self { files, build_id }) } else { Err(Error::new(problems.join("; "))) }
    }
}

fn open_matching(path: &Path, owner: u32, build_id: &str) -> Result<File> {
    let name = path.display();
    // Opening a FIFO would otherwise wait for a writer.
    let file = match File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Err(Error::new(format!("{name} is missing"))),
        opened => opened.context(format_args!("cannot open {name}"))?,
    };
    let status = file.metadata().context(format_args!("cannot read {name}"))?;
    // Root executes these files, so nobody may be able to change one who cannot change the running binary too.
    if status.uid() != owner {
        return Err(Error::new(format!(
            "{name} belongs to uid {}, and the running binary to uid {owner}",
            status.uid()
        )));
    }
    if status.mode() & 0o002 != 0 {
        return Err(Error::new(format!("{name} can be written by every user")));
    }
    if !status.is_file() || status.mode() & 0o111 == 0 {
        return Err(Error::new(format!("{name} is not an executable file")));
    }
    match build_id::read(&file) {
        Some(found) if found == build_id => Ok(file),
        Some(found) => {
            Err(Error::new(format!("{name} is of build {found}, and the running binary of build {build_id}")))
        }
        None => Err(Error::new(format!("{name} is not of this build of agsh: it has no build id"))),
    }
}
