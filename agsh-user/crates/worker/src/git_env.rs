//! Configures git in the run so that it works under the guards. The settings are passed in environment variables, so
//! none of the user's files change.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use agsh_ipc::rules::Rules;

const COUNT: &str = "GIT_CONFIG_COUNT";
const SETTINGS: [(&str, &str); 3] = [
    // The guards forbid removing objects, so garbage collection would only duplicate them.
    ("gc.auto", "0"),
    ("maintenance.auto", "false"),
    // The git guard tracks a checkout by its process, so a checkout must not be parallel.
    ("checkout.workers", "1"),
];

/// Adds the settings to `env` as `GIT_CONFIG_*` variables, after any that the user has set.
pub(crate) fn add_to(env: &mut Vec<(OsString, OsString)>, rules: &Rules) {
    let Some((repository, ignored)) = &rules.repository else { return };
    let value = |name: &str| env.iter().find(|(known, _)| known == name).map(|(_, value)| value.clone());
    let mut settings: Vec<(String, OsString)> =
        SETTINGS.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    // The ignore list needs a private /tmp. Without the list, git also looks at the files that it can neither add nor
    // remove, and fails on them.
    if !ignored.is_empty()
        && rules.has_private_tmp
        && let Some(temporary) = value("TMPDIR")
        && let Ok(file) = write_ignored(Path::new(&temporary), ignored)
    {
        let git_dir = globset::escape(&repository.own_dir.to_string_lossy());
        settings.push((format!("includeIf.gitdir:{git_dir}.path"), file.into()));
    }
    let first: usize = value(COUNT).and_then(|count| count.to_str()?.parse().ok()).unwrap_or(0);
    env.retain(|(name, _)| name != COUNT);
    env.push((COUNT.into(), first.saturating_add(settings.len()).to_string().into()));
    for (number, (key, value)) in (first..usize::MAX).zip(settings) {
        env.push((format!("GIT_CONFIG_KEY_{number}").into(), key.into()));
        env.push((format!("GIT_CONFIG_VALUE_{number}").into(), value));
    }
}

/// Writes the ignore list under `temporary`, with a git config file that points to it. Returns the config file's path.
fn write_ignored(temporary: &Path, ignored: &str) -> std::io::Result<PathBuf> {
    let directory = temporary.join(".agsh-git");
    let list = directory.join("ignore");
    let settings = directory.join("settings");
    fs::create_dir(&directory)?;
    fs::write(&list, ignored)?;
    fs::write(&settings, format!("[core]\n\texcludesFile = \"{}\"\n", list.display()))?;
    Ok(settings)
}
