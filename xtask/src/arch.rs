//! The processors that agsh runs on.

use std::fmt::{self, Display};

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, clap::ValueEnum)]
pub enum Arch {
    #[value(alias = "x86_64")]
    Amd64,
    #[value(alias = "aarch64")]
    Arm64,
}

impl Arch {
    pub const ALL: [Self; 2] = [Self::Amd64, Self::Arm64];
    /// This machine's.
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    /// The name that Linux, Rust and rpm use. [`Display`] gives Debian's.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn rust_target(self) -> String {
        format!("{}-unknown-linux-gnu", self.machine())
    }

    /// The name of a program of GCC or binutils that makes files for this processor.
    pub fn tool(self, name: &str) -> String {
        format!("{}-linux-gnu-{name}", self.machine())
    }

    /// Tells what is made for another processor from this machine's own, in the name of a directory or a guest.
    pub fn label(self, name: impl Display) -> String {
        if self == Self::HOST { name.to_string() } else { format!("{name}-{self}") }
    }
}

impl Display for Arch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        })
    }
}
