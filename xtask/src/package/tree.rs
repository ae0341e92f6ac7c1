//! The files that a package installs: the binaries, their units, manual pages and completions.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt as _;
use std::path::Path;

use anyhow::{Context as _, Result};

use crate::arch::Arch;
use crate::checkout::{BINARIES, Checkout};
use crate::process::{Run as _, command};

pub const SETTINGS: &str = "etc/agsh/daemon.toml";
pub const SERVICE: &str = "usr/lib/systemd/system/agsh.service";
/// Each file of the checkout, with its place in the package.
const FILES: [(&str, &str); 11] = [
    ("packaging/agsh.service", SERVICE),
    ("packaging/agsh.socket", "usr/lib/systemd/system/agsh.socket"),
    ("packaging/agsh.sysusers", "usr/lib/sysusers.d/agsh.conf"),
    ("packaging/agsh.tmpfiles", "usr/lib/tmpfiles.d/agsh.conf"),
    ("packaging/daemon.toml", SETTINGS),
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

/// Fills `root` with the binaries in `built`. `agsh` is a build that runs on this machine.
pub fn lay_out(checkout: &Checkout, arch: Arch, built: &Path, agsh: &Path, root: &Path) -> Result<()> {
    let place = |name: &str| {
        let path = root.join(name);
        path.parent().map(fs::create_dir_all).transpose().map(|_| path)
    };
    for name in BINARIES {
        command(arch.tool("strip")).arg("-o").arg(place(&format!("usr/bin/{name}"))?).arg(built.join(name)).run()?;
    }
    for (source, name) in FILES {
        fs::copy(checkout.root.join(source), place(name)?).with_context(|| format!("cannot copy {source}"))?;
    }
    checkout.command("cp").args(["-R", "detections", "docs", "policies"]).arg(root.join("usr/share/doc/agsh")).run()?;
    for (shell, name) in COMPLETIONS {
        fs::write(place(name)?, command(agsh).args(["completions", shell]).read()? + "\n")?;
    }
    let manual = root.join("usr/share/man/man1");
    command(agsh).arg("man-pages").arg(&manual).run()?;
    command("gzip").arg("-9nr").arg(manual).run()?;
    fs::create_dir(root.join("etc/agsh/roles"))?;
    command("chmod").args(["-R", "u=rwX,go=rX"]).arg(root).run()?;
    // It can hold a collector's password.
    Ok(fs::set_permissions(root.join(SETTINGS), Permissions::from_mode(0o600))?)
}
