//! Records what the scan found in the manifest's survey, including the paths that git must ignore in the run.

use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};

use agsh_git::history;
use agsh_policy::{Repository, Survey};

use crate::guards::scan::Scan;

/// Fills in the survey's restricted paths, its repositories and the run's git excludes file.
///
/// The excludes file lists the `unaddable` paths, and everything in the work tree outside the workspace. It replaces
/// the user's own excludes file in the run, so it starts with that file's text, `user_excludes`.
pub(crate) fn complete_survey(
    survey: &mut Survey,
    workspace: &Path,
    scan: Scan,
    unaddable: &[PathBuf],
    repositories: Vec<Repository>,
    user_excludes: &str,
) {
    survey.restricted = scan.restricted;
    if let Some(top) = repositories.first().map(|first| &first.work_tree).filter(|top| workspace.starts_with(top)) {
        let line = |path: &Path| Some(ignore_pattern(path.strip_prefix(top).ok()?));
        let mut lines = Vec::new();
        // Ignore every sibling of each directory that leads from the top of the work tree to the workspace.
        let way: Vec<&Path> = workspace.ancestors().take_while(|above| above != top).collect();
        for step in way.into_iter().rev() {
            lines.extend(step.parent().and_then(line).map(|parent| format!("{parent}/*")));
            lines.extend(line(step).map(|step| format!("!{step}")));
        }
        for path in unaddable {
            // `git add` complains about a tracked file in an ignored directory, so only the files in it are ignored.
            lines.extend(line(path).map(|it| if path.is_dir() { format!("{it}/**\n!{it}/**/") } else { it }));
        }
        if !lines.is_empty() {
            survey.ignored = format!("{user_excludes}\n{}\n", lines.join("\n"));
        }
    }
    for repository in &repositories {
        let names = ["config", "config.worktree", "commondir", "hooks"];
        let paths =
            [&repository.git_dir, &repository.own_dir].into_iter().flat_map(|it| names.map(|name| it.join(name)));
        survey.restricted.extend(paths.filter(|path| path.exists()).chain([history::directory(repository)]));
    }
    survey.restricted.sort();
    survey.restricted.dedup();
    survey.repositories = repositories;
}

/// Returns a `.gitignore` pattern that matches only `path`, which is relative to the top of the work tree.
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
