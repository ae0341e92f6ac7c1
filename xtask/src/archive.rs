//! Debian's packages from a suite, or for a processor, that this machine's apt does not have.
//!
//! apt gets package lists of its own for them, so that this machine's sources stay as they are.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context as _, Result};

use crate::apt;
use crate::arch::Arch;
use crate::cache::Cache;
use crate::process::{Run as _, command, progress};

/// Debian 12, with its updates.
pub const DEBIAN_12: &str = "bookworm";
/// Its kernels follow the newest release of Linux.
pub const BACKPORTS: &str = "trixie-backports";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
/// Lists that are older than this are fetched again, so a new kernel is tested within a day.
const MAX_AGE: Duration = Duration::from_hours(24);

pub struct Archive {
    pub suite: &'static str,
    pub arch: Arch,
    directory: PathBuf,
}

impl Archive {
    pub fn open(cache: &Cache, suite: &'static str, arch: Arch) -> Result<Self> {
        let directory = cache.entry(&arch.label(suite), (), |directory| {
            fs::create_dir_all(directory.join("lists/partial"))?;
            fs::create_dir(directory.join("sources.list.d"))?;
            fs::write(directory.join("status"), "")?;
            Ok(fs::write(directory.join("sources.list"), sources(suite)?)?)
        })?;
        let archive = Self { suite, arch, directory };
        let updated = fs::metadata(archive.directory.join("updated")).and_then(|file| file.modified());
        if !updated.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < MAX_AGE)) {
            archive.update(cache)?;
        }
        Ok(archive)
    }

    pub fn update(&self, cache: &Cache) -> Result<()> {
        let _lock = cache.lock(&self.arch.label(self.suite))?;
        progress(format_args!("Updating the package lists of {} for {}", self.suite, self.arch));
        self.apt("apt-get").arg("update").stdout(std::io::stderr()).run()?;
        Ok(fs::write(self.directory.join("updated"), "")?)
    }

    pub fn apt(&self, program: &str) -> Command {
        let mut apt = command(program);
        let places = [
            ("Dir::State", ""),
            ("Dir::State::status", "status"),
            ("Dir::Cache", ""),
            ("Dir::Etc::sourcelist", "sources.list"),
            ("Dir::Etc::sourceparts", "sources.list.d"),
        ];
        for (option, name) in places {
            apt.arg("-o").arg(format!("{option}={}", self.directory.join(name).display()));
        }
        for option in ["APT::Architecture", "APT::Architectures"] {
            apt.arg("-o").arg(format!("{option}={}", self.arch));
        }
        apt.args(apt::WITHOUT_SANDBOX);
        apt
    }

    /// Puts the files of `package` in `directory`.
    pub fn unpack(&self, package: &str, directory: &Path) -> Result<()> {
        apt::unpack_with(self.apt("apt-get"), package, directory)
    }

    /// Downloads `packages` and all that they depend on into `directory`, and returns the files.
    pub fn download(&self, packages: &[&str], directory: &Path) -> Result<Vec<PathBuf>> {
        fs::create_dir_all(directory.join("partial"))?;
        let mut apt = self.apt("apt-get");
        apt.arg("-o").arg(format!("Dir::Cache::archives={}", directory.display()));
        apt.args(["-o", "Debug::NoLocking=true", "install", "--yes", "--download-only", "--no-install-recommends"]);
        apt.args(packages).stdout(std::io::stderr()).run()?;
        let files = fs::read_dir(directory)?.flatten().map(|file| file.path());
        Ok(files.filter(|path| path.extension().is_some_and(|extension| extension == "deb")).collect())
    }
}

/// The lines of a `sources.list` for `suite`, with the mirrors from which this machine gets Debian 12.
fn sources(suite: &str) -> Result<String> {
    apt::update()?;
    let targets =
        command("apt-get").args(["indextargets", "--format", "$(REPO_URI) $(RELEASE)", "Origin: Debian"]).read()?;
    let own: BTreeSet<_> = targets.lines().filter_map(|line| line.split_once(' ')).collect();
    let (mirror, _) = own.iter().find(|(_, name)| *name == DEBIAN_12).context("apt's sources must have Debian 12")?;
    let line = |mirror: &str, name: &str| format!("deb [signed-by={KEYRING}] {mirror} {name} main\n");
    let updates = own
        .iter()
        .filter(|(_, name)| [format!("{suite}-security"), format!("{suite}-updates")].contains(&(*name).into()));
    Ok(updates.fold(line(mirror, suite), |lines, (mirror, name)| lines + &line(mirror, name)))
}
