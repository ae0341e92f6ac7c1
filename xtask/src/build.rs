//! Builds agsh's binaries, for this machine's processor or for the other one.

use std::path::PathBuf;

use anyhow::{Context as _, Result};

use crate::arch::Arch;
use crate::archive::{Archive, DEBIAN_12};
use crate::process::{Run as _, progress};
use crate::setup::Tools;
use crate::{apt, toolchain};

/// Builds with the profile `dev` or `release`, and returns the directory of the binaries.
pub fn binaries(tools: &Tools, arch: Arch, is_release: bool) -> Result<PathBuf> {
    let mut cargo = tools.checkout.command("cargo");
    cargo.args(["build", "--locked"]).args(is_release.then_some("--release"));
    if arch != Arch::HOST {
        let (target, compiler) = (arch.rust_target(), arch.tool("gcc"));
        let packages =
            [format!("gcc-{}-linux-gnu", arch.machine().replace('_', "-")), format!("libc6-dev-{arch}-cross")];
        apt::install(&tools.cache, &packages.each_ref().map(String::as_str)).context(
            "cannot install a cross compiler. Debian's conflicts with gcc-multilib, which agsh does not need",
        )?;
        toolchain::add_target(&target)?;
        cargo.env(format!("CARGO_TARGET_{}_LINKER", target.replace('-', "_").to_uppercase()), compiler);
        cargo.args(["--target", &target]).env("LIBSECCOMP_LIB_PATH", libseccomp(tools, arch)?);
    }
    progress(format_args!("Building agsh for {arch}"));
    cargo.run()?;
    Ok(tools.checkout.output(arch, if is_release { "release" } else { "debug" }))
}

/// The directory of the other processor's libseccomp. Installing it would add that processor to this machine's dpkg.
fn libseccomp(tools: &Tools, arch: Arch) -> Result<PathBuf> {
    const PACKAGES: [&str; 2] = ["libseccomp2", "libseccomp-dev"];
    let entry = tools.cache.entry(&arch.label("libseccomp"), PACKAGES, |entry| {
        let archive = Archive::open(&tools.cache, DEBIAN_12, arch)?;
        PACKAGES.iter().try_for_each(|package| archive.unpack(package, entry))
    })?;
    Ok(entry.join(format!("usr/lib/{}-linux-gnu", arch.machine())))
}
