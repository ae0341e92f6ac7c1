//! The flags that choose a run's permissions and its user.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use agsh_base::home::Home;
use agsh_base::text;
use agsh_ipc::run::Tier;
use agsh_manifest::{Files, Request, seal};
use agsh_policy::{Observing, Recording, SealedManifest, Source};
use agsh_project::Project;
use agsh_project::amend::ManifestFile;
use agsh_project::starter::FILE_NAME;
use anyhow::{Context as _, ensure};
use nix::unistd::{Uid, User};

use crate::detected::Detected;
use crate::label::{MAX_LABELS, parse_label};
use crate::one_off::OneOffRights;
use crate::task::TaskFile;
use crate::user::{UserDirectories, drop_root, find_user, user_by_id};
use crate::{choices, project_manifest};

#[derive(clap::Args, Clone, Debug, Default)]
pub struct PolicyFlags {
    /// The manifest file, which says what the run may do.
    #[arg(long, value_name = "FILE")]
    pub manifest: Option<PathBuf>,
    /// A role to add, as if it were listed in the manifest's `extends`. Can be repeated.
    #[arg(long, value_name = "NAME")]
    pub role: Vec<String>,
    #[command(flatten)]
    pub allow: OneOffRights,
    /// The project's directory, where the run starts [default: the current one].
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// The run's user, by name or uid. Only root may name another user.
    #[arg(long, value_name = "NAME")]
    pub user: Option<String>,
    /// A repository that the roles `coder` and `publisher` may reach, in addition to the workspace's own remotes. Can
    /// be repeated.
    #[arg(long, value_name = "URL")]
    pub repository: Vec<String>,
    /// A label for the run and its events, such as `branch:main`. Can be repeated.
    #[arg(long, value_name = "KEY:VALUE", value_parser = parse_label)]
    pub scope: Vec<(String, String)>,
    /// A task file, such as `.agent-task`, which gives these settings and the run's environment variables as
    /// `KEY=value` lines.
    #[arg(long, value_name = "FILE")]
    pub task: Option<PathBuf>,
    /// Log more detail, for `learn`, `diff` and `replay`.
    #[arg(
        long,
        value_parser = choices::recording(),
        value_name = "WHAT",
        num_args = 0..=1,
        require_equals = true,
        default_missing_value = "reads"
    )]
    pub record: Option<Recording>,
    /// Let through what the manifest would deny, and log it. The host's floor and ceiling and the guards still hold.
    #[arg(long)]
    pub observe: bool,
    /// What that flag and the host's mode come to.
    #[arg(skip)]
    pub observing: Option<Observing>,
    /// The plan file that these flags were merged with, if any.
    #[arg(skip)]
    pub plan: Option<PathBuf>,
    /// The role whose agent is to run, if the command is `agsh NAME`.
    #[arg(skip)]
    pub agent: Option<String>,
}

/// The flags merged with their task file, and the parts of that file that [`PolicyFlags`] has no field for.
pub(crate) struct MergedFlags {
    pub policy: PolicyFlags,
    pub enforcement: Option<Tier>,
    pub env: BTreeMap<String, String>,
}

/// The inputs of sealing that are captured before root is dropped, so that a manifest that only root can read works.
#[derive(Debug)]
pub struct Sources {
    pub manifest: Option<Source>,
    /// The effective uid of the caller, before any drop of privileges.
    caller: Uid,
}

/// Why a manifest is sealed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Inspect,
    /// The directories that last between runs are created too.
    Start,
}

impl PolicyFlags {
    pub(crate) fn is_empty(&self) -> bool {
        let Self { manifest, role, allow, repository, workspace, user, scope, task, record, observe, .. } = self;
        manifest.is_none()
            && role.is_empty()
            && allow.is_empty()
            && repository.is_empty()
            && workspace.is_none()
            && user.is_none()
            && scope.is_empty()
            && task.is_none()
            && record.is_none()
            && !observe
    }

    /// Reads the task file, if one is named, and merges it with these flags. Roles from both add up. For every other
    /// setting, and for each label, the flag takes precedence.
    pub(crate) fn merge_task_file(&self) -> anyhow::Result<MergedFlags> {
        let file = match &self.task {
            Some(path) => TaskFile::read(path)?,
            None => TaskFile::default(),
        };
        let mut policy = self.clone();
        policy.manifest = policy.manifest.or(file.manifest);
        policy.workspace = policy.workspace.or(file.workspace);
        policy.user = policy.user.or(file.user);
        policy.role.splice(..0, file.roles);
        for (key, value) in file.scope {
            if self.scope.iter().all(|(given, _)| *given != key) {
                policy.scope.push((key, value));
            }
        }
        Ok(MergedFlags { policy, enforcement: file.enforcement, env: file.env })
    }

    pub(crate) fn scope(&self) -> BTreeMap<String, String> {
        self.scope.iter().cloned().collect()
    }

    /// Validates the flags and reads the manifest's text, without parsing it.
    pub fn read(&self) -> anyhow::Result<Sources> {
        ensure!(
            self.manifest.is_some() || !self.role.is_empty() || self.agent.is_some(),
            "nothing is granted by default: pass --role NAME (such as engineer or reader), or --manifest FILE \
             (`agsh init` writes one)"
        );
        ensure!(self.scope.len() <= MAX_LABELS, "there are more than {MAX_LABELS} --scope labels");
        ensure!(self.scope().len() == self.scope.len(), "--scope gives one key twice");
        Ok(Sources { manifest: self.manifest.as_deref().map(Source::read).transpose()?, caller: Uid::effective() })
    }

    /// Returns the run's user, which is normally the caller. For root it is `--user`, or else whoever ran sudo, or else
    /// root itself.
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

    /// Switches permanently to the user that these flags name, if the caller is root, and returns their directories.
    pub fn become_user(&self) -> anyhow::Result<UserDirectories> {
        let user = self.user()?;
        let directories = UserDirectories::of(&user, Uid::effective());
        if Uid::effective().is_root() && !user.uid.is_root() {
            drop_root(&user)?;
        }
        Ok(directories)
    }

    pub fn user_directories(&self) -> anyhow::Result<UserDirectories> {
        Ok(UserDirectories::of(&self.user()?, Uid::effective()))
    }

    /// Seals the manifest for a command that starts no run. Under root, this process first becomes the run's user
    /// permanently, unless that user is root. It then sees the workspace as the start of a run would.
    pub(crate) fn seal_as_user(&self, home: &Home) -> anyhow::Result<SealedManifest> {
        let sources = self.read()?;
        let user = self.user()?;
        self.become_user()?;
        Ok(self.seal(&sources, &user, home, Purpose::Inspect)?.0)
    }

    /// Resolves the policy for `user`, and prints its warnings. This parses the manifest and walks the workspace, so
    /// the process must already be running as `user`.
    pub(crate) fn seal(
        &self,
        sources: &Sources,
        user: &User,
        home: &Home,
        purpose: Purpose,
    ) -> anyhow::Result<(SealedManifest, Detected)> {
        let UserDirectories { home: tilde, config } = UserDirectories::of(user, sources.caller);
        let home = &Home { user_config: Some(config.clone()), ..home.clone() };
        let workspace = seal::real_workspace(self.workspace.as_deref().unwrap_or(Path::new(".")))?;
        let manifest = match &sources.manifest {
            None if self.agent.is_some() => Some(project_manifest::choose(&workspace, &config)?),
            named => named.clone(),
        };
        let request = Request {
            manifest: manifest.as_ref(),
            roles: &self.role.iter().chain(&self.agent).cloned().collect::<Vec<_>>(),
            workspace: &workspace,
            tilde: &tilde,
            user_home: &user.dir,
            chosen_by: &self.task.iter().chain(&self.plan).cloned().collect::<Vec<_>>(),
        };
        let mut files = Files { observing: self.observing, ..Files::load(&request, home)? };
        let mut detected = Detected::default();
        if files.bodies().any(|body| body.is_agent || !body.detect.is_empty() || !body.servers.is_empty()) {
            let variables =
                std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
            // Under sudo the variables may be root's. `PATH` is still where the caller finds programs.
            let variables =
                variables.filter(|(name, _)| sources.caller == user.uid || !name.starts_with("XDG_")).collect();
            let own_home = tilde.canonicalize().unwrap_or_else(|_| tilde.clone());
            detected = Detected::add_to(
                &mut files,
                Project { workspace: workspace.clone(), home: own_home, config: config.clone(), variables },
                home,
            )?;
        }
        if !self.allow.is_empty() {
            files.roles.push(self.allow.role()?);
        }
        if purpose == Purpose::Start {
            detected.prepare()?;
        }
        let (mut sealed, warnings) = seal::seal_files(&request, files, home, None)?;
        for url in &self.repository {
            sealed.allow_named_repository(url)?;
        }
        sealed.recording = self.record;
        for warning in detected.warnings.iter().map(|warning| text::printable(warning)).chain(warnings) {
            eprintln!("agsh: warning: {warning}");
        }
        let is_default =
            manifest.as_ref().is_some_and(|manifest| sources.manifest.is_none() && manifest.path.is_none());
        let default_path = Some(workspace.join(FILE_NAME)).filter(|path| is_default && !path.exists());
        if let Some(manifest) = manifest
            && let Some(path) = manifest.path.clone().or(default_path)
        {
            let default_text = is_default.then(|| manifest.text().into());
            detected.manifest_file = Some(ManifestFile { path, default_text, workspace, home: tilde, config });
        }
        Ok((sealed, detected))
    }
}
