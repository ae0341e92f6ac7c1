//! Watches the git history of each repository that a top-level run may write to. The watch also covers the run's
//! children.

use agsh_base::output::print_error;
use agsh_common::rights::Rights;
use agsh_git::command::Git;
use agsh_git::history::LiveSnapshot;
use agsh_policy::{Evaluator, SealedManifest};
use nix::unistd::{AccessFlags, access};

#[derive(Default)]
pub(crate) struct HistoryWatches(Vec<LiveSnapshot>);

impl HistoryWatches {
    pub(crate) fn begin(sealed: &SealedManifest) -> anyhow::Result<Self> {
        let evaluators = sealed.sandboxes().into_iter().map(Evaluator::in_force);
        let evaluators = evaluators.collect::<Result<Vec<_>, _>>()?;
        let mut watches = Vec::new();
        let mut seen = Vec::new();
        for repository in &sealed.survey.repositories {
            let branches = repository.git_dir.join("refs/heads/main");
            let is_writable = evaluators.iter().any(|evaluator| evaluator.rights(&branches).contains(Rights::WRITE))
                && access(&repository.git_dir, AccessFlags::W_OK).is_ok();
            if !is_writable || seen.contains(&&repository.git_dir) {
                continue;
            }
            let Some(git) = Git::installed(repository) else { continue };
            seen.push(&repository.git_dir);
            // Start the run anyway, because the user may want it to repair a broken repository. Without a snapshot of
            // the refs, the run cannot restore guarded files.
            match LiveSnapshot::begin(git) {
                Ok((watch, notes)) => {
                    for note in notes {
                        print_error(&note);
                    }
                    watches.push(watch);
                }
                Err(error) => print_error(&format!("warning: the refs from before the run are not noted: {error}")),
            }
        }
        Ok(Self(watches))
    }

    /// Ends the watches and prints their findings. Call this only after every process of the run has exited.
    pub(crate) fn end(self) {
        for watch in self.0 {
            if let Some(note) = watch.end() {
                print_error(&note);
            }
        }
    }
}
