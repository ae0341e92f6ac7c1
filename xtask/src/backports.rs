//! The kernels of Debian's backports, which follow the newest release of Linux.
//!
//! apt gets package lists of its own for them, so that this machine's sources stay as they are.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context as _, Result};

use crate::apt;
use crate::cache::Cache;
use crate::process::{Run as _, command, progress};

const SUITE: &str = "trixie-backports";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
/// Lists that are older than this are fetched again, so a new kernel is tested within a day.
const MAX_AGE: Duration = Duration::from_hours(24);
/// The last part of a release's name. The cloud flavour has no 9p.
const FLAVOUR: &str = "+deb13-amd64";
/// From 6.19 on, a kernel comes in several packages.
const PARTS: [&str; 4] = ["image", "binary", "modules", "base"];

pub struct Backports {
    directory: PathBuf,
}

impl Backports {
    pub fn open(cache: &Cache) -> Result<Self> {
        let directory = cache.entry("backports", SUITE, |directory| {
            apt::update()?;
            let mirrors =
                command("apt-get").args(["indextargets", "--format", "$(REPO_URI)", "Release: bookworm"]).read()?;
            let mirror = mirrors.lines().next().context("apt's sources must have Debian 12")?;
            fs::create_dir_all(directory.join("lists/partial"))?;
            fs::create_dir(directory.join("sources.list.d"))?;
            fs::write(directory.join("status"), "")?;
            Ok(fs::write(directory.join("sources.list"), format!("deb [signed-by={KEYRING}] {mirror} {SUITE} main\n"))?)
        })?;
        let backports = Self { directory };
        let updated = fs::metadata(backports.directory.join("updated")).and_then(|file| file.modified());
        if !updated.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < MAX_AGE)) {
            backports.update(cache)?;
        }
        Ok(backports)
    }

    pub fn update(&self, cache: &Cache) -> Result<()> {
        let _lock = cache.lock("backports")?;
        progress(format_args!("Updating the package lists of {SUITE}"));
        self.apt("apt-get").arg("update").stdout(std::io::stderr()).run()?;
        Ok(fs::write(self.directory.join("updated"), "")?)
    }

    fn apt(&self, program: &str) -> Command {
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
        apt.args(apt::WITHOUT_SANDBOX);
        apt
    }

    fn packages(&self) -> Result<String> {
        self.apt("apt-cache").args(["pkgnames", "linux-"]).read()
    }

    /// The latest release whose name starts with `prefix`, such as `7.3.8+deb13-amd64` for `7.3.`.
    pub fn latest_release(&self, prefix: &str) -> Result<String> {
        latest(&self.packages()?, prefix).with_context(|| format!("{SUITE} has no kernel {prefix}*"))
    }

    /// Puts the files of a release in `directory`.
    pub fn unpack(&self, release: &str, directory: &Path) -> Result<()> {
        let offered = self.packages()?;
        for package in PARTS.map(|part| format!("linux-{part}-{release}")) {
            if offered.lines().any(|name| name == package) {
                apt::unpack_with(self.apt("apt-get"), &package, directory)?;
            }
        }
        Ok(())
    }
}

fn latest(packages: &str, prefix: &str) -> Option<String> {
    let mut releases = Vec::new();
    for release in packages.lines().filter_map(|name| name.strip_prefix("linux-image-")) {
        let Some(version) = release.strip_suffix(FLAVOUR).filter(|version| version.starts_with(prefix)) else {
            continue;
        };
        if let Ok(numbers) = version.split('.').map(str::parse).collect::<Result<Vec<u32>, _>>() {
            releases.push((numbers, release));
        }
    }
    releases.into_iter().max().map(|(_, release)| release.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_release_is_found_by_its_numbers_and_in_the_plain_flavour() {
        let releases = "6.18.9+deb13-amd64 6.18.15+deb13-amd64 7.9.1+deb13-amd64 7.10.2+deb13-amd64 \
                        7.11.1+deb13-rt-amd64 7.11.1+deb13-amd64-dbg amd64";
        let packages =
            releases.split_whitespace().map(|it| ["linux-image-", it].concat()).collect::<Vec<_>>().join("\n");
        assert_eq!(latest(&packages, "6.18.").unwrap(), "6.18.15+deb13-amd64");
        assert_eq!(latest(&packages, "").unwrap(), "7.10.2+deb13-amd64");
        assert_eq!(latest(&packages, "6.1."), None);
    }
}
