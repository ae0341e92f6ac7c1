//! Debian's packages: installed on this machine, or only unpacked for a guest.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context as _, Result};

use crate::cache::Cache;
use crate::process::{Run as _, as_root, command, progress};

/// Changes whenever `apt-get update` brings news.
const LISTS: &str = "/var/lib/apt/lists";

/// Options for a download into the cache. As root, apt would warn that its own user cannot write there.
pub const WITHOUT_SANDBOX: [&str; 2] = ["-o", "APT::Sandbox::User=root"];

/// Installs those of `packages` that are missing.
pub fn install(cache: &Cache, packages: &[&str]) -> Result<()> {
    if missing(packages)?.is_empty() {
        return Ok(());
    }
    let _lock = cache.lock("apt")?;
    let missing = missing(packages)?;
    if missing.is_empty() {
        return Ok(());
    }
    progress(format_args!("Installing Debian packages: {}", missing.join(" ")));
    let install =
        || apt_get()?.args(["install", "--yes", "--no-install-recommends", "--no-remove"]).args(&missing).run();
    update().and_then(|()| install()).with_context(|| format!("cannot install {}", missing.join(" ")))
}

/// What installing `package` would install.
pub fn needed_for(package: &str) -> Result<Vec<String>> {
    update()?;
    Ok(to_install(&command("apt-get").args(["--simulate", "install", "--no-install-recommends", package]).read()?))
}

/// The package that `metapackage` stands for today, as `NAME=VERSION`.
pub fn resolve(cache: &Cache, metapackage: &str) -> Result<String> {
    // apt-cache takes seconds, which is too long for every boot.
    let lists = fs::metadata(LISTS).and_then(|lists| lists.modified()).ok();
    let entry = cache.entry(metapackage, lists, |entry| {
        let look_up = || {
            let record = command("apt-cache").args(["show", "--no-all-versions", metapackage]).read()?;
            pinned_dependency(&record).with_context(|| format!("{metapackage} depends on no one version"))
        };
        let package = look_up().or_else(|_| update().and_then(|()| look_up()));
        let package = package.with_context(|| format!("apt must offer {metapackage}, as Debian 12's sources do"))?;
        Ok(fs::write(entry.join("package"), package)?)
    })?;
    Ok(fs::read_to_string(entry.join("package"))?)
}

/// Puts the files of `package` in `directory`, without installing it.
pub fn unpack(package: &str, directory: &Path) -> Result<()> {
    unpack_with(command("apt-get"), package, directory)
}

/// The same, from the sources that `apt_get` has been given.
pub fn unpack_with(mut apt_get: Command, package: &str, directory: &Path) -> Result<()> {
    let downloads = directory.join("downloads");
    fs::create_dir_all(&downloads)?;
    apt_get
        .args(WITHOUT_SANDBOX)
        .args(["download", package])
        .current_dir(&downloads)
        .stdout(std::io::stderr())
        .run()?;
    for archive in fs::read_dir(&downloads)? {
        command("dpkg-deb").arg("--extract").arg(archive?.path()).arg(directory).run()?;
    }
    Ok(fs::remove_dir_all(downloads)?)
}

/// Refreshes the package lists, at most once.
pub fn update() -> Result<()> {
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.swap(true, Ordering::Relaxed) {
        progress("Updating the package lists");
        // One broken third-party source fails the update, though Debian's own lists have arrived.
        if let Err(error) = apt_get()?.arg("update").run() {
            eprintln!("warning: {error}; going on with the lists that there are");
        }
    }
    Ok(())
}

fn apt_get() -> Result<Command> {
    let mut apt = as_root("env")?;
    apt.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-o", "DPkg::Lock::Timeout=300"]);
    apt.stdout(std::io::stderr());
    Ok(apt)
}

fn missing<'a>(packages: &[&'a str]) -> Result<Vec<&'a str>> {
    let known = command("dpkg-query").args(["--show", "--showformat=${db:Status-Status} ${Package}\n"]).read();
    let known = known.with_context(|| format!("set-up needs Debian 12; it would install {}", packages.join(" ")))?;
    let installed: Vec<_> = known.lines().filter_map(|line| line.strip_prefix("installed ")).collect();
    Ok(packages.iter().copied().filter(|package| !installed.contains(package)).collect())
}

fn to_install(simulation: &str) -> Vec<String> {
    simulation.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next()).map(Into::into).collect()
}

pub fn pinned_dependency(record: &str) -> Option<String> {
    let first = record.lines().find_map(|line| line.strip_prefix("Depends: "))?.split(',').next()?;
    let (name, version) = first.strip_suffix(')')?.split_once(" (= ")?;
    Some(format!("{name}={version}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_apt_would_remove_is_not_among_what_it_would_install() {
        let simulation = "Remv qemu-utils [1:10.0]\nInst libfdt1 (1.6 [amd64])\nConf libfdt1 (1.6 [amd64])";
        assert_eq!(to_install(simulation), ["libfdt1"]);
    }

    #[test]
    fn a_metapackage_stands_for_its_pinned_dependency() {
        let record = "Package: linux-image-amd64\nDepends: linux-image-6.1.0-9-amd64 (= 6.1.27-1), other\nSize: 1";
        assert_eq!(pinned_dependency(record).unwrap(), "linux-image-6.1.0-9-amd64=6.1.27-1");
        assert_eq!(pinned_dependency("Package: make\nDepends: libc6 (>= 2.27)"), None);
    }
}
