//! Asks git for the settings of the workspace's repository.

use agsh_git::markers::ADDED_BY_A_RUN;
use agsh_git::repository;

use crate::project::Project;
use crate::tool::Tool;

/// Each remote costs a few programs at each start.
const MAX_REMOTES: usize = 16;

pub(super) struct Git(Tool);

impl Git {
    pub(super) fn find(project: &Project) -> Option<Self> {
        let git = Tool::find(project, &["git"])?;
        Some(Self(match repository::discover(&project.workspace, &[&project.home]) {
            Some(repository) => git.with("GIT_DIR", repository.own_dir),
            None => git,
        }))
    }

    pub(super) fn get(&self, key: &str) -> Option<String> {
        Some(self.0.output(&["config", "--get", key]).ok()?.trim().into())
    }

    /// Returns the URLs, after `insteadOf`, of the remotes that no run added.
    pub(super) fn remote_urls(&self) -> Vec<String> {
        let listed = self.0.output(&["remote", "--verbose"]).unwrap_or_default();
        let mut remotes: Vec<_> = listed.lines().filter_map(name_and_url).collect();
        remotes.dedup();
        // git exits with 1 only if the key is not set.
        let is_users = |name: &str| {
            let marker = self.0.run(&["config", "--get", &format!("remote.{name}.{ADDED_BY_A_RUN}")], "");
            marker.is_ok_and(|answer| answer.status.code() == Some(1))
        };
        remotes.into_iter().take(MAX_REMOTES).filter(|(name, _)| is_users(name)).map(|(_, url)| url.into()).collect()
    }
}

/// Splits a line such as `origin<TAB>URL (fetch)`.
fn name_and_url(line: &str) -> Option<(&str, &str)> {
    line.rsplit_once(" (")?.0.split_once('\t')
}
