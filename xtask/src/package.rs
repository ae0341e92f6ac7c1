//! `cargo xtask package`: a .deb with the binaries, its units, manual pages and completions.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt as _;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, Result};

use crate::apt;
use crate::checkout::BINARIES;
use crate::process::{Run as _, command, progress};
use crate::setup::{Tier, Tools};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Where the package is made, under the target directory.
pub const DIRECTORY: &str = "package";
const SETTINGS: &str = "etc/agsh/daemon.toml";
/// Each file of the checkout, with its place in the package.
const FILES: [(&str, &str); 14] = [
    ("packaging/agsh.service", "usr/lib/systemd/system/agsh.service"),
    ("packaging/agsh.socket", "usr/lib/systemd/system/agsh.socket"),
    ("packaging/agsh.sysusers", "usr/lib/sysusers.d/agsh.conf"),
    ("packaging/agsh.tmpfiles", "usr/lib/tmpfiles.d/agsh.conf"),
    ("packaging/daemon.toml", SETTINGS),
    ("packaging/debian/postinst", "DEBIAN/postinst"),
    ("packaging/debian/postrm", "DEBIAN/postrm"),
    ("packaging/debian/prerm", "DEBIAN/prerm"),
    ("agsh-user/proto/agsh/v1/agsh.proto", "usr/share/agsh/proto/agsh/v1/agsh.proto"),
    ("README.md", "usr/share/doc/agsh/README.md"),
    ("CHANGELOG.md", "usr/share/doc/agsh/CHANGELOG.md"),
    ("LICENSE-APACHE", "usr/share/doc/agsh/LICENSE-APACHE"),
    ("LICENSE-MIT", "usr/share/doc/agsh/LICENSE-MIT"),
    ("agsh-ebpf/LICENSE-GPL", "usr/share/doc/agsh/agsh-ebpf/LICENSE-GPL"),
];
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/agsh"),
    ("fish", "usr/share/fish/vendor_completions.d/agsh.fish"),
    ("zsh", "usr/share/zsh/vendor-completions/_agsh"),
];

#[derive(clap::Args, Clone)]
pub struct Args {
    /// Use the build that the tests use, which is quicker to make and slower to run
    #[arg(long)]
    pub debug: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    println!("{}", build(&Tools::set_up(Tier::Build)?, args)?.display());
    Ok(ExitCode::SUCCESS)
}

pub fn build(tools: &Tools, args: &Args) -> Result<PathBuf> {
    let checkout = &tools.checkout;
    apt::install(&tools.cache, &["binutils", "dpkg-dev"])?;
    progress("Building agsh");
    checkout.command("cargo").args(["build", "--locked"]).args((!args.debug).then_some("--release")).run()?;
    let built = checkout.target.join(if args.debug { "debug" } else { "release" });

    progress("Packing it");
    let work = checkout.target.join(DIRECTORY);
    let _ = fs::remove_dir_all(&work);
    let root = work.join("root");
    let place = |name: &str| {
        let path = root.join(name);
        path.parent().map(fs::create_dir_all).transpose().map(|_| path)
    };
    let mut binaries = Vec::new();
    for name in BINARIES {
        let installed = place(&format!("usr/bin/{name}"))?;
        command("strip").arg("-o").arg(&installed).arg(built.join(name)).run()?;
        binaries.push(installed);
    }
    let agsh = root.join("usr/bin/agsh");
    let manual = root.join("usr/share/man/man1");
    for (source, name) in FILES {
        fs::copy(checkout.root.join(source), place(name)?).with_context(|| format!("cannot copy {source}"))?;
    }
    checkout.command("cp").args(["-R", "detections", "docs", "policies"]).arg(root.join("usr/share/doc/agsh")).run()?;
    for (shell, name) in COMPLETIONS {
        fs::write(place(name)?, command(&agsh).args(["completions", shell]).read()? + "\n")?;
    }
    command(&agsh).arg("man-pages").arg(&manual).run()?;
    command("gzip").arg("-9nr").arg(manual).run()?;
    fs::create_dir(root.join("etc/agsh/roles"))?;
    fs::write(root.join("DEBIAN/conffiles"), format!("/{SETTINGS}\n"))?;
    fs::write(root.join("DEBIAN/control"), control(&checkout.root, &work, &binaries)?)?;
    command("chmod").args(["-R", "u=rwX,go=rX"]).arg(&root).run()?;
    // It can hold a collector's password.
    fs::set_permissions(root.join(SETTINGS), Permissions::from_mode(0o600))?;

    let package = work.join(format!("agsh_{VERSION}_amd64.deb"));
    let mut pack = command("dpkg-deb");
    pack.args(["--root-owner-group", if args.debug { "-Znone" } else { "-Zxz" }, "--build"]);
    pack.arg(&root).arg(&package).read()?;
    Ok(package)
}

fn control(checkout: &Path, work: &Path, binaries: &[PathBuf]) -> Result<String> {
    // dpkg-shlibdeps wants to be in a source package, though it needs nothing from there.
    fs::create_dir(work.join("debian"))?;
    fs::write(work.join("debian/control"), "")?;
    let libraries = command("dpkg-shlibdeps").arg("-O").args(binaries).current_dir(work).read()?;
    let libraries = libraries.strip_prefix("shlibs:Depends=").context("dpkg-shlibdeps named no library")?;
    let usage = command("du").args(["-sk", "--apparent-size", "root"]).current_dir(work).read()?;
    let size = usage.split_whitespace().next().unwrap_or_default();
    let template = fs::read_to_string(checkout.join("packaging/debian/control"))?;
    Ok(template.replace("@VERSION@", VERSION).replace("@SIZE@", size).replace("@LIBRARIES@", libraries))
}
