//! Locates agsh's binaries. They are installed in one directory, so each finds the others next to its own executable.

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

    /// Returns the path at which this binary is expected, without checking that it exists. The path is the same in all
    /// of agsh's processes, even in one whose own executable was replaced by an upgrade.
    pub fn path(self) -> std::io::Result<PathBuf> {
        Ok(std::env::current_exe()?.with_file_name(self.name()))
    }
}

impl fmt::Display for Binary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
