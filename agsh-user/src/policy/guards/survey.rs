//! What the start of a run learned about its files, for those that build the sandbox.

use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};

use agsh_common::rights::Rights;
use serde::{Deserialize, Serialize};

use super::scan::Scan;
use crate::git::{Repository, history};
use crate::policy::error::Error;
use crate::policy::judge::{hits, missing};
use crate::policy::pattern::Subject;
use crate::policy::sealed::Sealed;
use crate::policy::validate::check_path;

/// Each is a mount. A secret file beyond them is denied.
pub(super) const MAX_STAND_INS: usize = 256;
pub(super) const MAX_STAND_IN_BYTES: usize = 512 << 10;
/// In the Landlock tier each is a mount.
pub(super) const MAX_RESTRICTED: usize = 2000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Survey {
    /// The topmost existing paths, in the workspace and its repositories, that a rule takes some right from.
    pub restricted: Vec<PathBuf>,
    pub stand_ins: Vec<StandIn>,
    /// Those in the workspace, after the one that it is in.
    pub repositories: Vec<Repository>,
    /// For the first of those, the lines that keep git from looking at what the run can neither add nor remove.
    pub ignored: String,
    /// The names of the first one's remotes that no run added.
    pub remotes: Vec<String>,
}

/// What the run sees in place of a file that holds a secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StandIn {
    pub path: PathBuf,
    #[serde(with = "serde_bytes")]
    pub content: Vec<u8>,
}

impl Survey {
    pub(in crate::policy) fn check(&self) -> Result<(), Error> {
        let bytes: usize = self.stand_ins.iter().map(|stand_in| stand_in.content.len()).sum();
        if self.stand_ins.len() > 2 * MAX_STAND_INS
            || bytes > 2 * MAX_STAND_IN_BYTES
            || self.restricted.len() > 4 * MAX_RESTRICTED
        {
            return Err(Error::Invalid("the run has too many guarded files; start it in a smaller workspace".into()));
        }
        self.stand_ins.iter().try_for_each(|stand_in| check_path("a secret file", &stand_in.path))
    }

    /// A child has its parent's denies, and so needs what holds them. It sees no copy of a file that its parent cannot.
    pub(in crate::policy) fn inherit(&mut self, parent: &Sealed) {
        let is_readable = |path: &Path| missing(&hits(parent, &Subject::path(path)), Rights::READ) == Rights::NONE;
        self.stand_ins.retain(|stand_in| is_readable(&stand_in.path));
        self.stand_ins.extend(parent.survey.stand_ins.iter().cloned());
        self.restricted.extend(parent.survey.restricted.iter().cloned());
        self.restricted.sort();
        self.restricted.dedup();
    }

    /// `users_own` is the user's own list of names for git to ignore, which the new one takes the place of.
    pub(super) fn complete(
        &mut self,
        workspace: &Path,
        scan: Scan,
        untouchable: &[PathBuf],
        repositories: Vec<Repository>,
        users_own: &str,
    ) {
        self.restricted = scan.restricted;
        if let Some(top) = repositories.first().map(|first| &first.work_tree).filter(|top| workspace.starts_with(top)) {
            let line = |path: &Path| Some(ignore_pattern(path.strip_prefix(top).ok()?));
            let mut lines = Vec::new();
            let way: Vec<&Path> = workspace.ancestors().take_while(|above| above != top).collect();
            for step in way.into_iter().rev() {
                lines.extend(step.parent().and_then(line).map(|parent| format!("{parent}/*")));
                lines.extend(line(step).map(|step| format!("!{step}")));
            }
            for path in untouchable {
                // `git add` complains of a tracked file whose directory is ignored.
                lines.extend(line(path).map(|it| if path.is_dir() { format!("{it}/**\n!{it}/**/") } else { it }));
            }
            if !lines.is_empty() {
                self.ignored = format!("{users_own}\n{}\n", lines.join("\n"));
            }
        }
        for repository in &repositories {
            let names = ["config", "config.worktree", "commondir", "hooks"];
            let paths =
                [&repository.git_dir, &repository.own_dir].into_iter().flat_map(|it| names.map(|name| it.join(name)));
            self.restricted.extend(paths.filter(|path| path.exists()).chain([history::directory(repository)]));
        }
        self.restricted.sort();
        self.restricted.dedup();
        self.repositories = repositories;
    }
}

/// A line of a `.gitignore` that matches just this path beneath the top.
fn ignore_pattern(path: &Path) -> String {
    let mut pattern = String::new();
    for name in path {
        pattern.push('/');
        for c in String::from_utf8_lossy(name.as_bytes()).chars() {
            match c {
                '*' | '?' | '[' | '\\' | ' ' => pattern.extend(['\\', c]),
                '\n' | '\r' => pattern.push('?'),
                _ => pattern.push(c),
            }
        }
    }
    pattern
}
