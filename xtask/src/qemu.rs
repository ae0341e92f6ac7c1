//! The emulator: the machine's own if it has one, and otherwise Debian's, unpacked in the cache.
//!
//! Installing it would remove a `qemu-utils` of another version, such as the one from backports.

use std::env;
use std::path::PathBuf;

use anyhow::Result;

use crate::apt;
use crate::cache::Cache;
use crate::process::{find, progress};

const PROGRAM: &str = "qemu-system-x86_64";
/// The program finds the others' modules and firmware relative to itself.
const PACKAGES: [&str; 5] = ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios", "ipxe-qemu"];

pub fn set_up(cache: &Cache) -> Result<PathBuf> {
    if let Some(program) = find(PROGRAM, env::var_os("PATH").unwrap_or_default()) {
        return Ok(program);
    }
    let entry = cache.entry("qemu", PACKAGES, |entry| {
        let needed = apt::needed_for(PACKAGES[0])?;
        let libraries: Vec<_> = needed.iter().map(String::as_str).filter(|name| !PACKAGES.contains(name)).collect();
        apt::install(cache, &libraries)?;
        progress(format_args!("Unpacking QEMU in {}", entry.display()));
        PACKAGES.iter().try_for_each(|package| apt::unpack(package, entry))
    })?;
    Ok(entry.join("usr/bin").join(PROGRAM))
}
