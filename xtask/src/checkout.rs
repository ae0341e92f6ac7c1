//! The source tree that xtask works on.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context as _, Result};

use crate::arch::Arch;
use crate::process::{Run as _, command, progress};

/// Selects every crate but agsh-ebpf, which builds only for the BPF target.
pub const HOST_CRATES: [&str; 3] = ["--workspace", "--exclude", "agsh-ebpf"];

/// The directory of agsh's libraries.
pub const CRATES: &str = "agsh-user/crates";
/// What a build of the package `agsh` makes. They work only when they are together in one directory.
pub const BINARIES: [&str; 4] = ["agsh", "agshd", "agsh-broker", "agsh-worker"];

pub struct Checkout {
    pub root: PathBuf,
    pub target: PathBuf,
    /// The directory of the build that guests and scripts are given.
    pub profile: &'static str,
}

impl Checkout {
    pub fn find() -> Result<Self> {
        // Asked at run time first, since a target directory may have been moved here from another checkout.
        let xtask = env::var_os("CARGO_MANIFEST_DIR").unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into());
        let root = Path::new(&xtask).join("..").canonicalize().context("cannot find the checkout")?;
        // This program is TARGET/PROFILE/xtask, however cargo was told where TARGET is.
        let target = env::current_exe()?.ancestors().nth(2).context("cannot find the target directory")?.to_owned();
        Ok(Self { root, target, profile: "debug" })
    }

    /// A command that starts at the top of the checkout.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = command(program);
        command.current_dir(&self.root);
        command
    }

    pub fn build(&self) -> Result<()> {
        progress("Building agsh");
        self.command("cargo").arg("build").run()
    }

    /// The directory in which cargo leaves what it builds for `arch`.
    pub fn output(&self, arch: Arch, profile: &str) -> PathBuf {
        if arch == Arch::HOST { self.target.join(profile) } else { self.target.join(arch.rust_target()).join(profile) }
    }

    pub fn agsh(&self) -> PathBuf {
        self.target.join(self.profile).join("agsh")
    }
}
