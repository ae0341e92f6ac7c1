//! The flags that say what a run may do, and as whom.

use agsh_manifest::seal::{self, Request};
use agsh_policy::{Recording, SealedManifest, Source};
use std::collections::BTreeMap;
use std::ffi::CString;
use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};

use agsh_base::home::Home;
use agsh_base::text;
use anyhow::{Context as _, bail, ensure};
use nix::unistd::{Gid, Uid, User};

use crate::choices;
use crate::task::Task;

/// Labels are repeated in every event of the run.
pub(crate) const MAX_LABELS: usize = 16;
const MAX_LABEL_BYTES: usize = 256;

#[derive(clap::Args, Clone, Debug, Default)]
pub struct PolicyFlags {
    /// The manifest that says what the run may do.
    #[arg(long, value_name = "FILE")]
    pub manifest: Option<PathBuf>,
    /// A role, as if in the manifest's `extends`. Repeat it for more.
    #[arg(long, value_name = "NAME")]
    pub role: Vec<String>,
    /// The project's directory, where the run starts [default: the current one].
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// The run's user, by name or number. Only root may name another.
    #[arg(long, value_name = "NAME")]
    pub user: Option<String>,
    /// A repository that `coder` or `publisher` may reach, beside the workspace's own remotes. Repeat it for more.
    #[arg(long, value_name = "URL")]
    pub repository: Vec<String>,
    /// A label for the run and its events, such as `branch:main`. Repeat it for more.
    #[arg(long, value_name = "KEY:VALUE", value_parser = parse_label)]
    pub scope: Vec<(String, String)>,
    /// A file such as `.agent-task`, with these settings and the run's variables as `KEY=value` lines.
    #[arg(long, value_name = "FILE")]
    pub task: Option<PathBuf>,
    /// Log more, for `learn`, `diff` and `replay`.
    #[arg(long, value_parser = choices::recording(), value_name = "WHAT", num_args = 0..=1, require_equals = true, default_missing_value = "reads")]
    pub record: Option<Recording>,
    /// The plan that these were read from.
    #[arg(skip)]
    pub plan: Option<PathBuf>,
}

/// What has to be read before root drops to the run's user.
#[derive(Debug)]
pub struct Sources {
    pub manifest: Option<Source>,
    caller: Uid,
}

impl PolicyFlags {
    pub fn is_empty(&self) -> bool {
        let Self { manifest, role, repository, workspace, user, scope, task, record, .. } = self;
        manifest.is_none()
            && role.is_empty()
            && repository.is_empty()
            && workspace.is_none()
            && user.is_none()
            && scope.is_empty()
            && task.is_none()
            && record.is_none()
    }

    /// These flags on top of their task file's, with the rest of that file. Roles add up, and a flag wins otherwise.
    pub(crate) fn with_task(&self) -> anyhow::Result<Task> {
        let mut task = self.task.as_deref().map(Task::read).transpose()?.unwrap_or_default();
        let (file, mut flags) = (task.flags, self.clone());
        flags.manifest = flags.manifest.or(file.manifest);
        flags.workspace = flags.workspace.or(file.workspace);
        flags.user = flags.user.or(file.user);
        flags.role.splice(..0, file.role);
        flags.scope.extend(file.scope.into_iter().filter(|(key, _)| self.scope.iter().all(|(given, _)| given != key)));
        task.flags = flags;
        Ok(task)
    }

    pub fn scope(&self) -> BTreeMap<String, String> {
        self.scope.iter().cloned().collect()
    }

    pub fn read(&self) -> anyhow::Result<Sources> {
        ensure!(
            self.manifest.is_some() || !self.role.is_empty(),
            "nothing is granted by default: pass --role NAME (such as engineer or reader), or --manifest FILE \
             (`agsh init` writes one)"
        );
        ensure!(self.scope.len() <= MAX_LABELS, "there are more than {MAX_LABELS} --scope labels");
        ensure!(self.scope().len() == self.scope.len(), "--scope gives one key twice");
        Ok(Sources { manifest: self.manifest.as_deref().map(Source::read).transpose()?, caller: Uid::effective() })
    }

    /// The caller. For root it is `--user`, or else whoever ran sudo, or else root.
    pub fn user(&self) -> anyhow::Result<User> {
        let caller = Uid::effective();
        let user = match (&self.user, std::env::var("SUDO_UID")) {
            (Some(name), _) => find_user(name)?,
            (None, Ok(number)) if caller.is_root() => {
                user_by_id(Uid::from_raw(number.parse().context("SUDO_UID is not a number")?))?
            }
            (None, _) => user_by_id(caller)?,
        };
        ensure!(caller.is_root() || user.uid == caller, "only root can act as another user; drop --user, or use sudo");
        Ok(user)
    }

    /// Resolves the policy for `user`, and prints its warnings.
    pub fn seal(&self, sources: &Sources, user: &User, home: &Home) -> anyhow::Result<SealedManifest> {
        // As in a shell, `~` follows HOME, but only where that is this user's own setting and directory.
        let is_own =
            |dir: &PathBuf| dir.is_absolute() && dir.metadata().is_ok_and(|dir| dir.uid() == user.uid.as_raw());
        let tilde = std::env::var_os("HOME").map(PathBuf::from).filter(|dir| sources.caller == user.uid && is_own(dir));
        let request = Request {
            manifest: sources.manifest.as_ref(),
            roles: &self.role,
            workspace: self.workspace.as_deref().unwrap_or(Path::new(".")),
            tilde: tilde.as_deref().unwrap_or(&user.dir),
            user_home: &user.dir,
            chosen_by: &self.task.iter().chain(&self.plan).cloned().collect::<Vec<_>>(),
        };
        let (mut sealed, warnings) = seal::seal(&request, home)?;
        self.repository.iter().try_for_each(|url| sealed.reach_named_repository(url))?;
        sealed.recording = self.record;
        for warning in warnings {
            eprintln!("agsh: warning: {warning}");
        }
        Ok(sealed)
    }
}

fn find_user(name: &str) -> anyhow::Result<User> {
    if let Some(user) = User::from_name(name).context("cannot look up the user")? {
        return Ok(user);
    }
    match name.parse() {
        // The system calls take the highest number to mean "leave the user as it is".
        Ok(number) if number != u32::MAX => user_by_id(Uid::from_raw(number)),
        _ => bail!("there is no user `{}`", text::printable(name)),
    }
}

/// A number with no account, as containers often have, gets a group of the same number and no home.
fn user_by_id(uid: Uid) -> anyhow::Result<User> {
    Ok(User::from_uid(uid).context("cannot look up the user")?.unwrap_or_else(|| User {
        name: uid.to_string(),
        passwd: CString::default(),
        uid,
        gid: Gid::from_raw(uid.as_raw()),
        gecos: CString::default(),
        dir: "/nonexistent".into(),
        shell: "/bin/sh".into(),
    }))
}

pub(crate) fn parse_label(label: &str) -> Result<(String, String), String> {
    match label.split_once(':') {
        _ if label.len() > MAX_LABEL_BYTES => Err(format!("a label can have at most {MAX_LABEL_BYTES} bytes")),
        _ if text::printable(label) != label => Err("a label cannot hold control characters".into()),
        Some((key, value)) if !key.is_empty() && !value.is_empty() => Ok((key.into(), value.into())),
        _ => Err("write a key, a colon and a value, such as branch:main".into()),
    }
}
