//! Builds the environment of a run's programs from the caller's variables, the manifest, and the variables that agsh
//! sets.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};

use agsh_base::home::{HOME_VARIABLE, Home};
use agsh_common::rights::Rights;
use agsh_policy::{Evaluator, SealedManifest};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Uid, User};
use serde::{Deserialize, Serialize};

const SYSTEM_PATH: [&str; 6] = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

/// What a run inherits from its caller. Stored launches hold this as JSON, so its fields keep their serialized names.
#[derive(Serialize, Deserialize)]
pub(crate) struct CallerEnv {
    variables: Vec<(OsString, OsString)>,
    /// The variables from a task file, which override all others.
    set: BTreeMap<String, String>,
    pub umask: u32,
    pub open_files: u64,
}

impl CallerEnv {
    /// Captures this process's variables, umask and fd limit. No other thread may be creating files, because the umask
    /// can be read only by setting it.
    pub(crate) fn capture(set: BTreeMap<String, String>) -> anyhow::Result<Self> {
        let mask = umask(Mode::empty());
        umask(mask);
        let (open_files, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        Ok(Self { variables: std::env::vars_os().collect(), set, umask: mask.bits(), open_files })
    }

    /// A task file's variables are for the run alone.
    pub(crate) fn for_servers(&self) -> Self {
        Self { variables: self.variables.clone(), set: BTreeMap::new(), ..*self }
    }

    pub(crate) fn keep_only_path(&mut self) {
        self.variables.retain(|(name, _)| name == "PATH");
    }

    /// Removes the variables that the manifest would not pass to any of its sandboxes, so that they are not stored.
    pub(crate) fn keep_only_for(&mut self, sealed: &SealedManifest) {
        self.variables
            .retain(|(name, _)| name == "PATH" || sealed.rights_of_all_sandboxes().any(|it| passes(it, name)));
    }
}

/// Whether the manifest's `env.pass` covers the variable. It never covers agsh's own `AGSH_` variables.
fn passes(sealed: &SealedManifest, name: &OsStr) -> bool {
    let name = name.as_bytes();
    let matches_name = |rule: &String| {
        rule.strip_suffix('*').map_or(name == rule.as_bytes(), |prefix| name.starts_with(prefix.as_bytes()))
    };
    !name.starts_with(b"AGSH_") && sealed.env_pass.iter().any(matches_name)
}

/// Returns the run's environment. `temporary` is the directory that replaces a private `/tmp` in the Landlock tier,
/// which cannot mount one.
pub(crate) fn for_run(
    sealed: &SealedManifest,
    home: &Home,
    caller_env: &CallerEnv,
    temporary: Option<&Path>,
    proxy: Vec<(OsString, OsString)>,
) -> anyhow::Result<Vec<(OsString, OsString)>> {
    // Roles set variables that put caches in the private /tmp, so those paths must move to `temporary` too.
    let relocated = |value: &str| -> OsString {
        if let Some(temporary) = temporary
            && let Ok(rest) = Path::new(value).strip_prefix("/tmp")
            && sealed.private_dir_of(value.as_ref()).is_some()
        {
            temporary.iter().chain(rest).collect::<PathBuf>().into()
        } else {
            value.into()
        }
    };
    let mut env = BTreeMap::from([
        ("PATH".into(), path(sealed, caller_env)?),
        ("HOME".into(), sealed.home.clone().into()),
        ("TMPDIR".into(), relocated("/tmp")),
        ("AGSH_WORKSPACE".into(), sealed.workspace.clone().into()),
    ]);
    if let Ok(Some(User { name, shell, .. })) = User::from_uid(Uid::effective()) {
        env.extend([
            ("USER".into(), name.clone().into()),
            ("LOGNAME".into(), name.into()),
            ("SHELL".into(), shell.into()),
        ]);
    }
    // A wildcard in `env.pass` does not override the variables above. An exact name does.
    for (name, value) in caller_env.variables.iter().filter(|(name, _)| passes(sealed, name)).cloned() {
        if !env.contains_key(&name) || sealed.env_pass.iter().any(|rule| name == rule.as_str()) {
            env.insert(name, value);
        }
    }
    env.extend(proxy);
    env.extend(sealed.env_set.iter().map(|(name, value)| (name.into(), relocated(value))));
    if let Some(dir) = &home.moved_to {
        env.insert(HOME_VARIABLE.into(), dir.into());
    }
    env.extend(caller_env.set.iter().map(|(name, value)| (name.into(), value.into())));
    Ok(env.into_iter().collect())
}

/// Builds the run's `PATH`. Directories in which the run may execute something come first, in the caller's order, so
/// that a denied program does not shadow an allowed one. The other system directories follow, so that a denied program
/// is reported as denied and not as missing.
fn path(sealed: &SealedManifest, caller_env: &CallerEnv) -> anyhow::Result<OsString> {
    let evaluator = Evaluator::in_force(sealed.clone())?;
    let grants: Vec<_> = sealed
        .exec_prefixes()
        .map(|prefix| if prefix.is_file() { prefix.with_file_name("") } else { prefix })
        .collect();
    let has_a_grant = |directory: &PathBuf| {
        directory.is_absolute()
            && directory
                .canonicalize()
                .is_ok_and(|path| grants.contains(&path) || evaluator.decide_on_host(&path, Rights::EXEC).allowed)
    };
    let callers_path =
        caller_env.variables.iter().find(|(name, _)| name == "PATH").map(|(_, path)| path.clone()).unwrap_or_default();
    let system = SYSTEM_PATH.into_iter().map(PathBuf::from);
    // Add granted toolchain directories such as ~/.cargo/bin, which sudo removes from the caller's PATH.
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
