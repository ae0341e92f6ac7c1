//! The emulator: the machine's own if it has one, and otherwise Debian's, unpacked in the cache.
//!
//! Installing it would remove a `qemu-utils` of another version, such as the one from backports.

use std::env;
use std::path::PathBuf;

use anyhow::Result;

use crate::apt;
use crate::arch::Arch;
use crate::cache::Cache;
use crate::process::{find, progress};

/// The program finds the modules and firmware of the other packages relative to itself.
const AMD64_PACKAGES: &[&str] = &["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios", "ipxe-qemu"];
const ARM64_PACKAGES: &[&str] = &["qemu-system-arm", "qemu-system-common", "qemu-system-data", "ipxe-qemu"];

/// Returns the program that emulates `arch`.
pub fn set_up(cache: &Cache, arch: Arch) -> Result<PathBuf> {
    let name = format!("qemu-system-{}", arch.machine());
    if let Some(program) = find(&name, env::var_os("PATH").unwrap_or_default()) {
        return Ok(program);
    }
    let packages = if arch == Arch::Amd64 { AMD64_PACKAGES } else { ARM64_PACKAGES };
    let entry = cache.entry(&arch.label("qemu"), packages, |entry| {
        let needed = apt::needed_for(packages[0])?;
        let libraries: Vec<_> = needed.iter().map(String::as_str).filter(|name| !packages.contains(name)).collect();
        apt::install(cache, &libraries)?;
        progress(format_args!("Unpacking QEMU in {}", entry.display()));
        packages.iter().try_for_each(|package| apt::unpack(package, entry))
    })?;
    Ok(entry.join("usr/bin").join(name))
}
