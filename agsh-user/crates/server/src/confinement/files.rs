//! The broker's Landlock rules: which files it may read, change and execute.

use std::fs;
use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};

use agsh_base::error::{Context as _, Result};
use agsh_base::home::Home;
use agsh_host::Host;
use agsh_ipc::settings::{Destination, Settings};
use landlock::{
    ABI, Access as _, AccessFs, AccessNet, BitFlags, Ruleset, RulesetAttr as _, RulesetCreatedAttr as _, RulesetStatus,
    Scope, make_bitflags, path_beneath_rules,
};
use nix::unistd::{User, geteuid};

type Rights = BitFlags<AccessFs>;

const READ: Rights = make_bitflags!(AccessFs::{ReadFile});
const EXECUTE: Rights = make_bitflags!(AccessFs::{ReadFile | Execute});
/// Regular files and directories only: no links, sockets or devices.
const WRITE: Rights =
    make_bitflags!(AccessFs::{ReadFile | WriteFile | Truncate | MakeReg | MakeDir | RemoveFile | RemoveDir | Refer});
/// What the broker cannot read, besides its own user's home. The rest of the host stays readable, because the C
/// library's resolver and user database read wherever the host's configuration leads them.
const UNREADABLE: [&str; 3] = ["/dev", "/home", "/root"];
/// The C library falls back on the second where `getrandom` fails.
const DEVICES: [(&str, Rights); 2] =
    [("/dev/null", make_bitflags!(AccessFs::{ReadFile | WriteFile | Truncate})), ("/dev/urandom", READ)];

/// Each path with the rights that the broker has beneath it.
pub(super) fn of_broker(home: &Home, settings: &Settings) -> Result<Vec<(PathBuf, Rights)>> {
    let mut grants: Vec<_> = DEVICES.into_iter().map(|(path, rights)| (path.into(), rights)).collect();
    grants.extend(all_but(Path::new("/"), &unreadable(home)).into_iter().map(|path| (path, READ)));
    grants.extend(configuration(home).into_iter().map(|path| (path, READ)));
    grants.extend(own_program()?);
    grants.push((home.state.clone(), WRITE));
    grants.push((home.trust(), WRITE));
    for destination in settings.exporters.values() {
        if let Destination::File(rotation) = destination {
            grants.extend(export_directory(&rotation.path).map(|directory| (directory.into(), WRITE)));
        }
    }
    Ok(grants)
}

/// Returns whether the kernel has Landlock. It enforces as much of this as its version can. A path that cannot be
/// opened is left out, since the broker could not use it anyway.
pub(super) fn restrict_to(grants: &[(PathBuf, Rights)]) -> Result<bool> {
    const ABI_USED: ABI = ABI::V6;
    let restrict = || {
        // Listing stays allowed: the paths in a run's request for rights are resolved here, wherever they are.
        let mut ruleset = Ruleset::default()
            .handle_access(AccessFs::from_all(ABI_USED) & !AccessFs::ReadDir)?
            .handle_access(AccessNet::BindTcp)?
            .scope(Scope::from_all(ABI_USED))?
            .create()?;
        for (path, rights) in grants {
            ruleset = ruleset.add_rules(path_beneath_rules([path], *rights))?;
        }
        ruleset.restrict_self()
    };
    Ok(restrict().context("cannot confine the broker with Landlock")?.ruleset != RulesetStatus::NotEnforced)
}

/// Creates the directory of an exported file, so that the rule need not be on a wider one. If the broker may not, the
/// rule goes on the nearest directory that exists, and the export starts once the operator has created the rest.
fn export_directory(file: &Path) -> Option<&Path> {
    let _ = fs::create_dir_all(file.parent()?);
    file.ancestors().skip(1).find(|path| path.is_dir())
}

/// Returns the real paths of the directories that the broker cannot read.
fn unreadable(home: &Home) -> Vec<PathBuf> {
    let own_user = User::from_uid(geteuid()).ok().flatten();
    // A system user often has `/` for a home, and the package's user has the state directory.
    let own_home = own_user.map(|user| user.dir).filter(|path| path.parent().is_some() && *path != home.state);
    // Without root, the broker has the same user as the key that signs the log.
    let keys = Some(home.keys()).filter(|keys| keys.metadata().is_ok_and(|found| found.uid() == geteuid().as_raw()));
    UNREADABLE
        .into_iter()
        .map(PathBuf::from)
        .chain(own_home)
        .chain(keys)
        .filter_map(|path| path.canonicalize().ok())
        .collect()
}

/// The fewest paths that cover all of `top` but `excluded`. Landlock has no deny rules, so a directory above an
/// excluded path is granted entry by entry.
pub(super) fn all_but(top: &Path, excluded: &[PathBuf]) -> Vec<PathBuf> {
    if excluded.iter().any(|path| path == top) {
        return Vec::new();
    }
    if !excluded.iter().any(|path| path.starts_with(top)) {
        return vec![top.into()];
    }
    let entries = fs::read_dir(top).into_iter().flatten().flatten().map(|entry| entry.path());
    // A rule on a link would be a rule on its target.
    entries.filter(|path| !path.is_symlink()).flat_map(|path| all_but(&path, excluded)).collect()
}

/// agsh's own settings and runtime files, and the certificates that the operator names. Any of them may be in a home.
fn configuration(home: &Home) -> Vec<PathBuf> {
    // `host.toml` may be a link that leads out of the directory.
    let mut paths = vec![home.config.clone(), home.host_policy(), home.runtime.clone(), home.public_key()];
    // A mistake in `host.toml` is reported to whoever next starts a run.
    paths.extend(Host::load(home).ok().and_then(|host| host.egress.ca_file));
    paths.extend(std::env::var_os("SSL_CERT_FILE").map(PathBuf::from));
    paths.extend(std::env::var_os("SSL_CERT_DIR").iter().flat_map(std::env::split_paths));
    paths
}

/// This binary, its loader and its libraries, which the broker executes again for each jq filter.
fn own_program() -> Result<Vec<(PathBuf, Rights)>> {
    let maps = fs::read("/proc/self/maps").context("cannot read /proc/self/maps")?;
    // This names the binary even if an upgrade has replaced the file.
    let mut grants = vec![(PathBuf::from("/proc/self/exe"), EXECUTE)];
    for line in String::from_utf8_lossy(&maps).lines().filter(|line| line.contains(" r-xp ")) {
        let Some((directory, name)) = line.find('/').and_then(|start| line[start..].rsplit_once('/')) else { continue };
        if name.starts_with("ld-") {
            // A rule is on an inode, and an upgrade of the C library replaces the loader's.
            grants.push((directory.into(), EXECUTE));
        } else {
            // `LD_LIBRARY_PATH` or an rpath can name a library in a home, which no other rule covers.
            grants.push((Path::new(directory).join(name), READ));
        }
    }
    Ok(grants)
}
