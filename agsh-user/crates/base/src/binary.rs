//! agsh's binaries. They are installed in one directory, and each finds the others beside its own file.

use std::fmt;
use std::path::PathBuf;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    Cli,
    Daemon,
    Broker,
    Worker,
}

impl Binary {
    pub const ALL: [Self; 4] = [Self::Cli, Self::Daemon, Self::Broker, Self::Worker];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cli => "agsh",
            Self::Daemon => "agshd",
            Self::Broker => "agsh-broker",
            Self::Worker => "agsh-worker",
        }
    }

    /// Where it belongs, whether or not it is there. The path is the same in each of agsh's processes, even in one
    /// whose own file an upgrade has replaced.
    pub fn path(self) -> std::io::Result<PathBuf> {
        Ok(std::env::current_exe()?.with_file_name(self.name()))
    }
}

impl fmt::Display for Binary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
