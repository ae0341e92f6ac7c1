//! Packs one tree of files as a .deb, an .rpm and a tarball.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};

use super::tree::{SERVICE, SETTINGS};
use crate::arch::Arch;
use crate::checkout::BINARIES;
use crate::process::{Run as _, command};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The names of the .deb, the .rpm and the tarball.
pub fn names(arch: Arch) -> [String; 3] {
    let rpm = format!("agsh-{VERSION}-1.{}.rpm", arch.machine());
    [format!("agsh_{VERSION}_{arch}.deb"), rpm, format!("{}.tar.gz", top_of_tarball(arch))]
}

fn top_of_tarball(arch: Arch) -> String {
    format!("agsh-{VERSION}-linux-{}", arch.machine())
}

pub struct Packer {
    /// The checkout's directory `packaging`.
    pub packaging: PathBuf,
    /// The files to install.
    pub root: PathBuf,
    /// An empty directory, but for `root`.
    pub work: PathBuf,
    pub arch: Arch,
    /// Whether to save the time of compressing.
    pub is_debug: bool,
}

impl Packer {
    pub fn pack_all(&self, directory: &Path) -> Result<()> {
        let [deb, rpm, tarball] = names(self.arch).map(|name| directory.join(name));
        self.deb(&deb)?;
        self.rpm(&rpm)?;
        self.tarball(&tarball)
    }

    fn copy_of_root(&self, name: &str) -> Result<PathBuf> {
        let copy = self.work.join(name);
        command("cp").arg("-a").args([&self.root, &copy]).run()?;
        Ok(copy)
    }

    fn deb(&self, package: &Path) -> Result<()> {
        let root = self.copy_of_root("deb")?;
        let usage = command("du").args(["-sk", "--apparent-size"]).arg(&root).read()?;
        let mut needs = command("readelf");
        needs.args(["--dynamic", "--version-info"]).args(BINARIES.map(|name| root.join("usr/bin").join(name)));
        let control = fs::read_to_string(self.packaging.join("debian/control"))?
            .replace("@VERSION@", VERSION)
            .replace("@ARCH@", &self.arch.to_string())
            .replace("@SIZE@", usage.split_whitespace().next().unwrap_or_default())
            .replace("@LIBRARIES@", &debian_dependencies(&needs.env("LC_ALL", "C").read()?)?);
        let scripts = root.join("DEBIAN");
        command("cp").arg("-R").args([&self.packaging.join("debian"), &scripts]).run()?;
        fs::write(scripts.join("control"), control)?;
        fs::write(scripts.join("conffiles"), format!("/{SETTINGS}\n"))?;
        command("chmod").args(["-R", "u=rwX,go=rX"]).arg(scripts).run()?;
        let compression = if self.is_debug { "-Znone" } else { "-Zxz" };
        command("dpkg-deb").args(["--root-owner-group", compression, "--build"]).args([&root, package]).read().map(drop)
    }

    fn rpm(&self, package: &Path) -> Result<()> {
        let macros = [
            format!("_topdir {}", self.work.join("rpm").display()),
            format!("_rpmdir {}", package.parent().unwrap_or(package).display()),
            format!("_build_name_fmt {}", package.file_name().unwrap_or_default().display()),
            format!("_binary_payload {}", if self.is_debug { "w0.ufdio" } else { "w6.xzdio" }),
            format!("agsh_root {}", self.root.display()),
            format!("agsh_version {VERSION}"),
        ];
        let mut rpmbuild = command("rpmbuild");
        rpmbuild.args(["-bb", "--target", &format!("{}-linux", self.arch.machine())]);
        rpmbuild.args(macros.iter().flat_map(|definition| ["--define", definition]));
        rpmbuild.arg(self.packaging.join("agsh.spec")).read().map(drop)
    }

    /// Its one directory has what the others put in `/usr`, and is meant for `/usr/local`.
    fn tarball(&self, package: &Path) -> Result<()> {
        let root = self.copy_of_root("tarball")?;
        let service = fs::read_to_string(root.join(SERVICE))?;
        fs::write(root.join(SERVICE), service.replace("=/usr/bin/", "=/usr/local/bin/"))?;
        fs::copy(self.packaging.join("daemon.toml"), root.join("usr/share/doc/agsh/daemon.toml"))?;
        fs::rename(root.join("usr/share/zsh/vendor-completions"), root.join("usr/share/zsh/site-functions"))?;
        let top = top_of_tarball(self.arch);
        fs::rename(root.join("usr"), root.join(&top))?;
        let mut tar = command("tar");
        tar.args(["--create", "--owner=0", "--group=0", "--numeric-owner", "--mode=u=rwX,go=rX", "--sort=name"]);
        tar.args(["--use-compress-program", if self.is_debug { "gzip -1n" } else { "gzip -9n" }]);
        tar.arg("--file").arg(package).arg(top).current_dir(root).run()
    }
}

/// Turns what readelf says of the binaries into the packages that they need. dpkg-shlibdeps could do that only for this
/// machine's processor.
fn debian_dependencies(report: &str) -> Result<String> {
    let versions = report.split_whitespace().filter_map(|word| word.strip_prefix("GLIBC_2.")?.parse::<u32>().ok());
    let libc = format!("libc6 (>= 2.{})", versions.max().context("the binaries use no C library")?);
    let mut packages = BTreeSet::new();
    for library in report.lines().filter_map(|line| line.split_once("Shared library: [")?.1.strip_suffix(']')) {
        packages.insert(match library {
            "libc.so.6" | "libm.so.6" => &libc,
            _ if library.starts_with("ld-linux-") => &libc,
            "libgcc_s.so.1" => "libgcc-s1 (>= 4.2)",
            "libseccomp.so.2" => "libseccomp2 (>= 2.5.1)",
            _ => bail!("no Debian package is known for {library}"),
        });
    }
    Ok(packages.into_iter().collect::<Vec<_>>().join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_symbol_sets_the_c_library_and_an_unknown_library_is_an_error() {
        let report = "(NEEDED) Shared library: [libc.so.6]\n(NEEDED) Shared library: [libm.so.6]\n\
                      Name: GLIBC_2.9 Name: GLIBC_2.34 Name: GLIBC_2.2.5\n";
        assert_eq!(debian_dependencies(report).unwrap(), "libc6 (>= 2.34)");
        assert!(debian_dependencies(&format!("{report}(NEEDED) Shared library: [libssl.so.3]")).is_err());
    }
}
