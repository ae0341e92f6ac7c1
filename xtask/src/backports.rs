//! The kernels of Debian's backports.

use std::path::Path;

use anyhow::{Context as _, Result};

use crate::arch::Arch;
use crate::archive::Archive;
use crate::process::Run as _;

/// From 6.19 on, a kernel comes in several packages.
const PARTS: [&str; 4] = ["image", "binary", "modules", "base"];

fn packages(archive: &Archive) -> Result<String> {
    archive.apt("apt-cache").args(["pkgnames", "linux-"]).read()
}

/// The latest release whose name starts with `prefix`, such as `7.3.8+deb13-amd64` for `7.3.`.
pub fn latest_release(archive: &Archive, prefix: &str) -> Result<String> {
    latest(&packages(archive)?, prefix, archive.arch)
        .with_context(|| format!("{} has no kernel {prefix}* for {}", archive.suite, archive.arch))
}

/// Puts the files of a release in `directory`.
pub fn unpack(archive: &Archive, release: &str, directory: &Path) -> Result<()> {
    let offered = packages(archive)?;
    for package in PARTS.map(|part| format!("linux-{part}-{release}")) {
        if offered.lines().any(|name| name == package) {
            archive.unpack(&package, directory)?;
        }
    }
    Ok(())
}

fn latest(packages: &str, prefix: &str, arch: Arch) -> Option<String> {
    // The cloud flavour has no 9p.
    let flavour = format!("+deb13-{arch}");
    let mut releases = Vec::new();
    for release in packages.lines().filter_map(|name| name.strip_prefix("linux-image-")) {
        let Some(version) = release.strip_suffix(&flavour).filter(|version| version.starts_with(prefix)) else {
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
        assert_eq!(latest(&packages, "6.18.", Arch::Amd64).unwrap(), "6.18.15+deb13-amd64");
        assert_eq!(latest(&packages, "", Arch::Amd64).unwrap(), "7.10.2+deb13-amd64");
        assert_eq!(latest(&packages, "6.1.", Arch::Amd64), None);
    }
}
