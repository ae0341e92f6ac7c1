//! The programs of a guest whose processor is not this machine's: a small Debian 12, and the tests' Python packages.
//!
//! No program of that processor can run here, so the packages are only unpacked. What their scripts would do, as far as
//! the tests need it, is done by hand.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};

use crate::arch::Arch;
use crate::archive::{Archive, DEBIAN_12};
use crate::disk::make_ext4;
use crate::process::{Run as _, command, progress};
use crate::setup::{SYSTEM_PYTHON, Tools};

const PACKAGES: &str = "?essential bpftool btrfs-progs ca-certificates curl dosfstools e2fsprogs g++ git kmod libseccomp2 \
                        make mawk mount netbase nodejs openssl procps python3 python3-venv rpm sqlite3 strace sudo \
                        systemd tmux tzdata usr-is-merged xfsprogs";
/// The linters run on this machine.
const UNUSED_REQUIREMENTS: [&str; 2] = ["mypy", "ruff"];

const DIRECTORIES: &str = "usr/bin usr/sbin usr/lib usr/local/bin usr/local/lib usr/local/share etc/ssl/certs opt var/lib/dpkg/info var/lib/dpkg/updates";
const LINKS: [(&str, &str); 9] = [
    ("bin", "usr/bin"),
    ("sbin", "usr/sbin"),
    ("lib", "usr/lib"),
    ("usr/bin/awk", "mawk"),
    ("usr/bin/cc", "gcc"),
    ("usr/bin/c++", "g++"),
    ("usr/bin/which", "which.debianutils"),
    ("etc/localtime", "/usr/share/zoneinfo/Etc/UTC"),
    ("etc/mtab", "/proc/self/mounts"),
];
const COPIES: [(&str, &str); 4] = [
    ("usr/share/base-passwd/passwd.master", "etc/passwd"),
    ("usr/share/base-passwd/group.master", "etc/group"),
    ("usr/share/libc-bin/nsswitch.conf", "etc/nsswitch.conf"),
    ("usr/share/base-files/profile", "etc/profile"),
];
const FILES: [(&str, &str); 10] = [
    ("etc/fstab", "# The initramfs has made the mounts.\n"),
    ("etc/pam.d/common-account", "account required pam_permit.so\n"),
    ("etc/pam.d/common-auth", "auth required pam_permit.so\n"),
    ("etc/pam.d/common-password", ""),
    ("etc/pam.d/common-session", ""),
    ("etc/pam.d/common-session-noninteractive", "session required pam_permit.so\n"),
    ("etc/hostname", "localhost\n"),
    ("etc/hosts", "127.0.0.1 localhost\n::1 localhost\n"),
    ("etc/resolv.conf", ""),
    ("var/lib/dpkg/info/format", "1\n"),
];

/// Returns the image of the guest's root file system.
pub fn disk(tools: &Tools, arch: Arch) -> Result<PathBuf> {
    let entry = tools.cache.entry(&arch.label("root"), (PACKAGES, DIRECTORIES, LINKS, COPIES, FILES), |entry| {
        progress(format_args!("Unpacking Debian 12 for {arch}"));
        let (root, downloads) = (entry.join("root"), entry.join("downloads"));
        let packages: Vec<_> = PACKAGES.split_whitespace().collect();
        unpack(&Archive::open(&tools.cache, DEBIAN_12, arch)?.download(&packages, &downloads)?, &root)?;
        configure(&root)?;
        make_ext4(&root, &entry.join("disk"))?;
        Ok([root, downloads].iter().try_for_each(fs::remove_dir_all)?)
    })?;
    Ok(entry.join("disk"))
}

fn unpack(packages: &[PathBuf], root: &Path) -> Result<()> {
    for directory in DIRECTORIES.split_whitespace() {
        fs::create_dir_all(root.join(directory))?;
    }
    for (link, target) in LINKS {
        symlink(target, root.join(link))?;
    }
    let mut status = String::new();
    for package in packages {
        let extract = r#"dpkg-deb --fsys-tarfile "$0" | tar --extract --keep-directory-symlink --directory "$1""#;
        command("bash").args(["-o", "pipefail", "-c", extract]).args([package, root]).run()?;
        status += &command("dpkg-deb").arg("--field").arg(package).read()?;
        status += "\nStatus: install ok installed\n\n";
    }
    Ok(fs::write(root.join("var/lib/dpkg/status"), status)?)
}

fn configure(root: &Path) -> Result<()> {
    for (from, to) in COPIES {
        fs::copy(root.join(from), root.join(to)).with_context(|| format!("cannot copy {from}"))?;
    }
    for (name, content) in FILES {
        fs::write(root.join(name), content)?;
    }
    let mut bundle = Vec::new();
    for certificate in fs::read_dir(root.join("usr/share/ca-certificates/mozilla"))? {
        bundle.extend(fs::read(certificate?.path())?);
    }
    fs::write(root.join("etc/ssl/certs/ca-certificates.crt"), bundle)?;
    // Byte code is the same on every processor, and a guest compiles very slowly.
    let mut compile = command(SYSTEM_PYTHON);
    compile.args(["-m", "compileall", "-qq", "-f", "-x", "sitecustomize", "-s"]).arg(root).args(["-p", "/"]);
    compile.arg(root.join("usr/lib/python3.11")).env_remove("PYTHONPYCACHEPREFIX").run()
}

/// Returns a virtual environment with the wheels for `arch`.
pub fn venv(tools: &Tools, arch: Arch) -> Result<PathBuf> {
    let all = fs::read_to_string(tools.checkout.root.join("tests/requirements.txt"))?;
    let is_used =
        |line: &&str| !line.starts_with('#') && !UNUSED_REQUIREMENTS.iter().any(|name| line.starts_with(name));
    let requirements: Vec<_> = all.lines().filter(is_used).collect();
    tools.cache.entry(&arch.label("venv"), &requirements, |venv| {
        progress(format_args!("Installing Python packages for {arch}"));
        command(SYSTEM_PYTHON).args(["-m", "venv", "--without-pip"]).arg(venv).run()?;
        let mut pip = command(tools.venv()?.join("bin/python"));
        pip.args(["-m", "pip", "install", "--compile", "--disable-pip-version-check", "--only-binary=:all:"]);
        pip.args(["2014", "_2_28", "_2_34"].map(|level| format!("--platform=manylinux{level}_{}", arch.machine())));
        pip.arg("--target").arg(venv.join("lib/python3.11/site-packages")).args(&requirements);
        pip.env_remove("PYTHONPYCACHEPREFIX").stdout(std::io::stderr()).run()
    })
}
