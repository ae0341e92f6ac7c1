//! Reads git's config files, protects the programs and files that they name, and grants git the reads that it needs.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt as _;
use std::path::{Component, Path, PathBuf};

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_git::config;
use agsh_git::files::read_small;
use agsh_git::markers::{ADDED_BY_A_RUN, NAMED_REPOSITORY};
use agsh_policy::error::Error;
use agsh_policy::evaluator::hits;
use agsh_policy::{Author, Kind, Part, Pattern, Repository, Rule, Subject};
use agsh_sys::path::normalize;

use crate::guards::builder::{GuardBuilder, guard_rule};
use crate::guards::files::{entries, is_device};
use crate::guards::redact::without_userinfo;

/// The limit on the total number of includes, which also ends a cycle. git itself allows a nesting depth of ten.
const MAX_INCLUDED: usize = 256;
const MAX_REMOTES: usize = 64;
const MAX_WORKTREES: usize = 1000;
/// The last component of each config key whose value is a command that git runs as part of other work.
const COMMAND_KEYS: &str = "fsmonitor editor pager sshcommand askpass gitproxy alternaterefscommand helper program \
    defaultkeycommand clean smudge process textconv command external driver cmd path difffilter uploadpack receivepack \
    packobjectshook";
/// Config keys that name a file which git only reads.
const DATA_FILE_KEYS: [&str; 5] =
    ["core.excludesfile", "core.attributesfile", "commit.template", "mailmap.file", "blame.ignorerevsfile"];
/// The default ignore and attributes files, relative to the home directory.
const DEFAULT_IGNORE: &str = ".config/git/ignore";
const DEFAULT_ATTRIBUTES: &str = ".config/git/attributes";
/// The hooks that common git commands run. They are protected one by one where the whole of `core.hooksPath` cannot be,
/// such as when it is the work tree itself.
const HOOKS: &str = "applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg commit-msg \
    post-commit pre-rebase post-checkout post-merge pre-push post-rewrite pre-auto-gc reference-transaction post-index-change";
const GRANT_REASON: &str = "git's settings lead to it";

/// What the other guards need to know from git's config.
#[derive(Default)]
pub(crate) struct Settings {
    /// The resolved path of each config file that was read.
    pub files: Vec<PathBuf>,
    /// The text of the file that `core.excludesFile` names.
    pub ignored: String,
    /// The names of the first repository's remotes that no run added, for [`agsh_policy::Survey::remotes`].
    pub remotes: Vec<String>,
    /// The URLs of the remotes that no run added, in all the repositories, without credentials.
    pub urls: Vec<String>,
}

struct SettingsReader<'a, 'b> {
    builder: &'a mut GuardBuilder<'b>,
    home: PathBuf,
    /// Whether the manifest grants reading `~/.gitconfig`. If it does not, no read access is added for git's config.
    may_read_user_config: bool,
    settings: Settings,
    excludes: PathBuf,
    included: usize,
    /// The name and URL of each remote in the config files that were read for the current repository.
    remotes: Vec<(String, String)>,
    added_by_runs: Vec<String>,
    /// The `url.BASE.insteadOf` settings, each as a URL prefix and its replacement.
    rewrites: Vec<(String, String)>,
}

/// Reads the system's, the user's and each repository's git config, and adds the rules that they call for.
pub(crate) fn guard(builder: &mut GuardBuilder, repositories: &[Repository]) -> Result<Settings, Error> {
    let home = builder.sealed.home.clone();
    let may_read_user_config = {
        let path = home.join(".gitconfig");
        let hits = hits(builder.sealed, &Subject::path(&path));
        hits.iter().any(|hit| hit.list.kind != Kind::Private && hit.effect.granted.contains(Rights::READ))
    };
    let excludes = home.join(DEFAULT_IGNORE);
    let mut reader = SettingsReader {
        builder,
        home: home.clone(),
        may_read_user_config,
        settings: Settings::default(),
        excludes,
        included: 0,
        remotes: Vec::new(),
        added_by_runs: Vec::new(),
        rewrites: Vec::new(),
    };
    let mut work_trees: Vec<&Path> = repositories.iter().map(|repository| repository.work_tree.as_path()).collect();
    let workspace = reader.builder.sealed.workspace.clone();
    if work_trees.is_empty() {
        work_trees.push(&workspace);
    }

    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let from_env =
        [variable("XDG_CONFIG_HOME").map(|directory| directory.join("git/config")), variable("GIT_CONFIG_GLOBAL")];
    let usual = [
        "/etc/gitconfig".into(),
        "/usr/local/etc/gitconfig".into(),
        home.join(".config/git/config"),
        home.join(".gitconfig"),
    ];
    for path in usual.into_iter().chain(from_env.into_iter().flatten()) {
        reader.read(&path, &work_trees, true)?;
    }
    for name in [DEFAULT_IGNORE, DEFAULT_ATTRIBUTES] {
        reader.guard_data_file(&home.join(name));
    }
    for (index, Repository { git_dir, work_tree, .. }) in repositories.iter().enumerate() {
        let excludes = reader.excludes.clone();
        reader.read(&git_dir.join("config"), &[work_tree], false)?;
        let linked = entries(&git_dir.join("worktrees"), MAX_WORKTREES).into_iter().map(|(path, _)| path);
        for directory in linked.chain([git_dir.clone()]) {
            reader.read(&directory.join("config.worktree"), &[work_tree], false)?;
        }
        let own = reader.take_own_remotes();
        if index == 0 {
            reader.settings.remotes = own;
        } else {
            reader.excludes = excludes;
        }
    }
    let SettingsReader { builder, mut settings, excludes, .. } = reader;
    builder.apply();
    if builder.links.resolve_path(&excludes).is_some_and(|(real, _)| builder.rights_at(&real).contains(Rights::READ)) {
        settings.ignored = String::from_utf8_lossy(&read_small(&excludes).unwrap_or_default()).into();
    }
    Ok(settings)
}

impl SettingsReader<'_, '_> {
    /// Processes one config file and the files that it includes. A conditional include is always followed, because its
    /// condition may become true later.
    ///
    /// A repository's config may have come with a download, so it can only cause grants of further config files. Other
    /// files are granted only if `is_user_config` is set.
    fn read(&mut self, path: &Path, work_trees: &[&Path], is_user_config: bool) -> Result<(), Error> {
        let Some((real, _)) = self.builder.links.resolve_path(path).filter(|(real, _)| real.is_file()) else {
            return Ok(());
        };
        let unusable = |why: &str| {
            Error::Invalid(format!("cannot tell what git's settings in {} name: {why}", text::from_os(path)))
        };
        let text = match read_small(&real) {
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => return Ok(()),
            result => result.map_err(|error| unusable(&error.to_string()))?,
        };
        let entries =
            config::parse(&text).ok_or_else(|| unusable("the file does not parse; see `git config --list`"))?;
        if self.may_read_user_config {
            self.builder.grant(Kind::Read, &real, GRANT_REASON);
        }
        if !self.settings.files.contains(&real) {
            self.settings.files.push(real);
        }
        for entry in entries {
            let Some(value) = &entry.value else { continue };
            let value = value.kept.as_slice();
            let key = String::from_utf8_lossy(&entry.key);
            let section = key.split('.').next().unwrap_or_default();
            let name = key.rsplit('.').next().unwrap_or_default();
            if let Some((remote, _)) = key.strip_prefix("remote.").and_then(|rest| rest.rsplit_once('.')) {
                if name == ADDED_BY_A_RUN {
                    self.added_by_runs.push(remote.into());
                } else if ["url", "pushurl"].contains(&name) && self.remotes.len() < MAX_REMOTES {
                    self.remotes.push((remote.into(), text::from_bytes(&without_userinfo(value))));
                }
            }
            if key == NAMED_REPOSITORY {
                self.settings.urls.push(text::from_bytes(value));
            }
            if let Some(base) = key.strip_prefix("url.").and_then(|rest| rest.strip_suffix(".insteadof")) {
                self.rewrites.push((text::from_bytes(value), text::from_bytes(&without_userinfo(base.as_bytes()))));
            }
            if ["include", "includeif"].contains(&section) && name == "path" {
                let included = self.expand_path(value, path.parent().unwrap_or(path));
                self.protect(&included, &key);
                self.included += 1;
                if self.included > MAX_INCLUDED {
                    return Err(unusable(&format!("it passes the limit of {MAX_INCLUDED} includes")));
                }
                self.read(&included, work_trees, is_user_config)?;
            } else if DATA_FILE_KEYS.contains(&&*key) {
                let named = self.expand_path(value, work_trees[0]);
                if is_user_config && is_absolute_setting(value) {
                    self.guard_data_file(&named);
                }
                if key == DATA_FILE_KEYS[0] {
                    self.excludes = named;
                }
            } else if ["core.hookspath", "init.templatedir"].contains(&&*key) && !value.is_empty() {
                for work_tree in work_trees {
                    self.guard_directory(&key, value, work_tree, is_user_config);
                }
            } else if section == "pager"
                || (section != "submodule" && COMMAND_KEYS.split(' ').any(|known| known == name))
            {
                for work_tree in work_trees {
                    self.guard_command(&key, value, work_tree);
                }
            }
        }
        Ok(())
    }

    /// Records the URLs of the current repository's remotes that no run added, and returns the names of those remotes.
    fn take_own_remotes(&mut self) -> Vec<String> {
        let added_by_runs = std::mem::take(&mut self.added_by_runs);
        let mut names = Vec::new();
        for (name, url) in self.remotes.drain(..).filter(|(name, _)| !added_by_runs.contains(name)) {
            let rewrite =
                self.rewrites.iter().filter(|(start, _)| url.starts_with(start)).max_by_key(|(start, _)| start.len());
            self.settings.urls.push(rewrite.map_or(url.clone(), |(start, base)| url.replacen(start, base, 1)));
            names.push(name);
        }
        names
    }

    /// Turns a config value into a path. `~/` and `$HOME/` are expanded, and a relative path is joined to `start`.
    fn expand_path(&self, value: &[u8], start: &Path) -> PathBuf {
        let in_home = [&b"~/"[..], b"$HOME/"].into_iter().find_map(|prefix| value.strip_prefix(prefix));
        in_home.map_or_else(|| start.join(OsStr::from_bytes(value)), |rest| self.home.join(OsStr::from_bytes(rest)))
    }

    fn protect(&mut self, path: &Path, key: &str) {
        self.builder.protect(path, &rule_for(path, key));
    }

    /// Protects a relative path at every depth of the workspace. git resolves such a path in each work tree, including
    /// one that the run creates, and `git status` descends into nested work trees.
    fn protect_everywhere(&mut self, relative: &Path, key: &str) {
        let workspace = self.builder.sealed.workspace.clone();
        let is_plain = relative.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        let is_in_the_home = relative.starts_with("~") || relative.starts_with("$HOME");
        if is_plain && !is_in_the_home && self.builder.exposed_at(&workspace).contains(Rights::WRITE) {
            let names =
                relative.iter().filter(|name| *name != ".").map(|name| Part::Literal(name.to_string_lossy().into()));
            let pattern =
                Pattern::beneath(&workspace, &std::iter::once(Part::AnyDepth).chain(names).collect::<Vec<_>>());
            self.builder.add((Kind::RestoreOnly, Author::Found), &rule_for(relative, key), pattern);
        }
    }

    /// Grants reading a data file that git's config names, and protects its path. The grant follows symbolic links, so
    /// a run that could put a link there would give later runs access to any file.
    fn guard_data_file(&mut self, path: &Path) {
        if let Some((real, _)) = self.builder.links.resolve_path(path)
            && self.may_read_user_config
            && real.is_file()
        {
            self.builder.grant(Kind::Read, &real, GRANT_REASON);
        }
        self.builder.protect(path, &guard_rule(path, "git's settings name it, and every run may read where it leads"));
    }

    /// Protects the directory that `core.hooksPath` or `init.templateDir` names, and grants git the use of it if the
    /// user's own config names it.
    fn guard_directory(&mut self, key: &str, value: &[u8], work_tree: &Path, is_user_config: bool) {
        let named = self.expand_path(value, work_tree);
        let Some((real, _)) = self.builder.links.resolve_path(&named).filter(|(real, _)| !is_device(real)) else {
            return;
        };
        // Many source directories have a plain name such as `hooks`, so for such a name only the hook files are
        // protected.
        let relative = Path::new(OsStr::from_bytes(value));
        if relative.iter().count() > 1 || relative.file_name().is_some_and(|name| name.as_bytes().starts_with(b".")) {
            self.protect_everywhere(relative, key);
        } else {
            for hook in HOOKS.split(' ') {
                self.protect_everywhere(&relative.join(hook), key);
            }
        }
        if work_tree.starts_with(&real) || self.home.starts_with(&real) {
            for hook in HOOKS.split(' ') {
                self.protect(&named.join(hook), key);
            }
            return;
        }
        self.protect(&named, key);
        if self.may_read_user_config && is_user_config && is_absolute_setting(value) && real.is_dir() {
            self.builder.grant(if key == "core.hookspath" { Kind::Exec } else { Kind::Read }, &real, GRANT_REASON);
        }
    }

    /// Protects each word of a configured command that looks like a path, since any of them may be a script.
    fn guard_command(&mut self, key: &str, value: &[u8], work_tree: &Path) {
        for word in value.split(|byte| b" \t\n;&|()<>!\"'=".contains(byte)).chain([value]) {
            let path = self.expand_path(word, work_tree);
            let is_a_path = word.contains(&b'/') && !word.contains(&b' ') && !path.is_dir();
            if !word.is_empty() && (is_a_path || path.is_file()) {
                self.protect(&path, key);
                self.protect_everywhere(Path::new(OsStr::from_bytes(word)), key);
            }
        }
    }
}

fn rule_for(path: &Path, key: &str) -> Rule {
    let key: String = text::printable(key).chars().take(200).collect();
    guard_rule(&normalize(path), &format!("git's setting {key} names it, so it acts later, outside the sandbox"))
}

/// Returns whether a path in git's config is absolute or starts with `~/`, and so is the same in every repository.
fn is_absolute_setting(value: &[u8]) -> bool {
    value.starts_with(b"/") || value.starts_with(b"~/")
}
