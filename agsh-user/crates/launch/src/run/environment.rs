//! The environment of a run's programs: what the manifest passes and sets, and what agsh sets.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};

use agsh_base::home::{HOME_VARIABLE, Home};
use agsh_common::rights::Rights;
use agsh_policy::{Evaluator, SealedManifest};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, umask};
use serde::{Deserialize, Serialize};

const SYSTEM_PATH: [&str; 6] = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

/// What a run takes from whoever starts it.
#[derive(Serialize, Deserialize)]
pub struct CallerEnv {
    variables: Vec<(OsString, OsString)>,
    /// Those of a task file, which come before all others.
    set: BTreeMap<String, String>,
    pub umask: u32,
    pub open_files: u64,
}

impl CallerEnv {
    /// This process's. It must have no other thread that makes files.
    pub fn capture(set: BTreeMap<String, String>) -> anyhow::Result<Self> {
        let mask = umask(Mode::empty());
        umask(mask);
        let (open_files, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        Ok(Self { variables: std::env::vars_os().collect(), set, umask: mask.bits(), open_files })
    }

    pub(crate) fn keep_only_path(&mut self) {
        self.variables.retain(|(name, _)| name == "PATH");
    }

    /// Drops the variables that would not reach the run, before these are stored.
    pub(crate) fn keep_only_for(&mut self, sealed: &SealedManifest) {
        let engine = sealed.for_engine();
        self.variables.retain(|(name, _)| name == "PATH" || engine.iter().chain([sealed]).any(|it| passes(it, name)));
    }
}

fn passes(sealed: &SealedManifest, name: &OsStr) -> bool {
    let name = name.as_bytes();
    let matches_name = |rule: &String| {
        rule.strip_suffix('*').map_or(name == rule.as_bytes(), |prefix| name.starts_with(prefix.as_bytes()))
    };
    !name.starts_with(b"AGSH_") && sealed.env_pass.iter().any(matches_name)
}

/// `temporary` takes the place of a private `/tmp`, in a tier that cannot mount one.
pub(crate) fn for_run(
    sealed: &SealedManifest,
    home: &Home,
    caller_env: &CallerEnv,
    temporary: Option<&Path>,
    proxy: Vec<(OsString, OsString)>,
) -> anyhow::Result<Vec<(OsString, OsString)>> {
    // Roles point caches at the private /tmp.
    let relocated = |value: &str| -> OsString {
        let rest =
            Path::new(value).strip_prefix("/tmp").ok().filter(|_| sealed.private_dir_of(value.as_ref()).is_some());
        temporary
            .zip(rest)
            .map_or(value.into(), |(temporary, rest)| temporary.iter().chain(rest).collect::<PathBuf>().into())
    };
    let mut env = BTreeMap::from([
        ("PATH".into(), path(sealed, caller_env)?),
        ("HOME".into(), sealed.home.clone().into()),
        ("TMPDIR".into(), relocated("/tmp")),
        ("AGSH_WORKSPACE".into(), sealed.workspace.clone().into()),
    ]);
    // A wildcard does not reach the variables that agsh sets; naming one does.
    for (name, value) in caller_env.variables.iter().filter(|(name, _)| passes(sealed, name)).cloned() {
        if !env.contains_key(&name) || sealed.env_pass.iter().any(|rule| name == rule.as_str()) {
            env.insert(name, value);
        }
    }
    env.extend(proxy);
    env.extend(sealed.env_set.iter().map(|(name, value)| (name.into(), relocated(value))));
    env.extend(home.moved_to.iter().map(|dir| (HOME_VARIABLE.into(), dir.into())));
    env.extend(caller_env.set.iter().map(|(name, value)| (name.into(), value.into())));
    Ok(env.into_iter().collect())
}

/// The directories in which the run may execute something come first, in the caller's order, so that a
/// program that is denied does not hide one that is allowed. The system's others follow, so that a
/// denied program is reported as denied, not as missing.
fn path(sealed: &SealedManifest, caller_env: &CallerEnv) -> anyhow::Result<OsString> {
    let evaluator = Evaluator::new(sealed.clone())?;
    let grants: Vec<_> =
        sealed.programs().map(|prefix| if prefix.is_file() { prefix.with_file_name("") } else { prefix }).collect();
    let has_a_grant = |directory: &PathBuf| {
        directory.is_absolute()
            && directory
                .canonicalize()
                .is_ok_and(|path| grants.contains(&path) || evaluator.decide_on_host(&path, Rights::EXEC).allowed)
    };
    let callers_path =
        caller_env.variables.iter().find(|(name, _)| name == "PATH").map(|(_, path)| path.clone()).unwrap_or_default();
    let system = SYSTEM_PATH.into_iter().map(PathBuf::from);
    // sudo drops a toolchain such as ~/.cargo/bin from the caller's PATH.
    let toolchains = grants.iter().filter(|directory| {
        directory.ends_with("bin") && !SYSTEM_PATH.iter().any(|system| Path::new(system) == *directory)
    });
    let preferred =
        std::env::split_paths(&callers_path).chain(system.clone()).chain(toolchains.cloned()).filter(has_a_grant);
    let agsh_directory = std::env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
    let mut directories = Vec::new();
    for directory in preferred.chain(agsh_directory).chain(system) {
        if !directories.contains(&directory) && !directory.as_os_str().as_bytes().contains(&b':') {
            directories.push(directory);
        }
    }
    Ok(std::env::join_paths(directories)?)
}
