//! Chooses the steps of an undo. A path is taken back only through changes that lead up to what is there now.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use crate::journal::Change;
use crate::scope::GitPart;
use crate::state::{Gap, State};
use crate::undo::observe::{self, Observed, Observer};
use crate::undo::select::{Leftover, Undo};
use crate::undo::step::{Left, Plan, Reason, Step};

/// Returns what an undo would do. A path that cannot be read is taken to be as the run left it.
pub fn plan(undo: &Undo<'_>) -> anyhow::Result<Plan> {
    plan_with(undo, &mut Observer::new(&undo.history.header.scope, undo.store.settings.max_size), &|_| true)
}

/// Steps that are not `is_allowed` are left.
pub(super) fn plan_with(
    undo: &Undo<'_>,
    observer: &mut Observer<'_>,
    is_allowed: &dyn Fn(&Step) -> bool,
) -> anyhow::Result<Plan> {
    let mut planner = Planner { undo, steps: BTreeMap::new(), left: BTreeMap::new(), lost: HashMap::new() };
    for (path, chain) in undo.chosen()? {
        planner.add(path, &chain, observer.observe(path));
    }
    if undo.selection.paths.is_empty() && undo.selection.call.is_none() {
        planner.left.extend(undo.history.unlisted.iter().map(|it| (it.path.clone(), Reason::Unlisted(it.why))));
    }
    planner.keep_only_copies();
    planner.leave_if(|step| (!is_allowed(step)).then_some(Reason::NotAllowed));
    planner.keep_repositories_whole();
    planner.check_directories();
    let left = planner.left.into_iter().map(|(path, reason)| Left { path, reason }).collect();
    Ok(Plan { steps: planner.steps.into_values().collect(), left })
}

struct Planner<'a> {
    undo: &'a Undo<'a>,
    steps: BTreeMap<PathBuf, Step>,
    left: BTreeMap<PathBuf, Reason>,
    /// The paths that cannot be restored, by the inode that each had.
    lost: HashMap<u64, PathBuf>,
}

/// Whether `now` is the state `recorded`.
fn is_as_recorded(recorded: &State, now: &Observed) -> bool {
    match (recorded, &now.state) {
        (_, None) => true,
        (State::NotKept { why, .. }, Some(State::Absent)) => *why == Gap::Unreadable,
        (State::NotKept { changed, .. }, _) => now.changed <= *changed,
        (State::Rebuildable, Some(state)) => state.is_directory(),
        (_, Some(state)) => recorded.is_same(state),
    }
}

impl<'a> Planner<'a> {
    fn change(&self, index: usize) -> &'a Change {
        &self.undo.history.changes[index].change
    }

    /// Plans for one path. `chain` has the indexes of its chosen changes, and is not empty.
    fn add(&mut self, path: &Path, chain: &[usize], now: Observed) {
        let oldest = &self.change(chain[0]).before;
        let newest = &self.change(chain[chain.len() - 1]).after;
        let is_done = now.state.is_some() && !matches!(oldest, State::NotKept { .. }) && is_as_recorded(oldest, &now);
        if is_done && (*oldest != State::Rebuildable || newest == oldest || !newest.is_directory()) {
            return;
        }
        let mut position = match self.position(path, chain, &now) {
            Some(position) => position,
            None if self.undo.force => 0,
            None => {
                self.left.insert(path.into(), self.blame(path, chain[chain.len() - 1]));
                return;
            }
        };
        while position > 0 {
            if !self.undo.force && !self.change(chain[position - 1]).after.is_same(&self.change(chain[position]).before)
            {
                self.left.insert(path.into(), self.blame(path, chain[position - 1]));
                break;
            }
            position -= 1;
        }
        let target = self.change(chain[position]).before.clone();
        let current = now.state.unwrap_or_else(|| newest.clone());
        match (&target, newest) {
            (State::Rebuildable, _) | (_, State::Rebuildable) => {
                self.left.insert(path.into(), Reason::Rebuildable);
            }
            (State::NotKept { why, inode, .. }, _) => {
                self.lost.insert(*inode, path.into());
                self.left.insert(path.into(), Reason::NotKept(*why));
            }
            _ if target.is_same(&current) => {}
            _ => {
                self.steps.insert(path.into(), Step { path: path.into(), current, target });
            }
        }
    }

    /// Returns the place in `chain` of the change that has left the path as it is now.
    fn position(&self, path: &Path, chain: &[usize], now: &Observed) -> Option<usize> {
        let last = chain.len() - 1;
        if is_as_recorded(&self.change(chain[last]).after, now) {
            return Some(last);
        }
        let state = now.state.as_ref()?;
        self.undo.earlier.get(path)?.iter().rev().find_map(|leftover| match leftover {
            Leftover::Missing if state.is_absent() => Some(last),
            Leftover::Restored(restored) if restored.is_same(state) => {
                chain.iter().rposition(|&index| self.change(index).after.is_same(state))
            }
            _ => None,
        })
    }

    /// Says who changed `path` after the change `index`.
    fn blame(&self, path: &Path, index: usize) -> Reason {
        let history = self.undo.history;
        let next = history.changes[index + 1..].iter().find(|later| later.change.path.as_os_str() == path.as_os_str());
        match next.and_then(|later| later.by) {
            Some(call) => Reason::ChangedByCall(history.calls[call].call.id.clone()),
            None => Reason::ChangedByOther,
        }
    }

    fn leave_if(&mut self, reason: impl Fn(&Step) -> Option<Reason>) {
        let left = &mut self.left;
        self.steps.retain(|path, step| {
            let Some(reason) = reason(step) else { return true };
            left.insert(path.clone(), reason);
            false
        });
    }

    /// Leaves a file that the run has moved from a path that cannot be restored.
    fn keep_only_copies(&mut self) {
        let lost = std::mem::take(&mut self.lost);
        if !lost.is_empty() {
            self.leave_if(|step| {
                Some(Reason::OnlyCopy(lost.get(&observe::status(&step.path).ok()?.stamp.inode)?.clone()))
            });
        }
    }

    fn keep_repositories_whole(&mut self) {
        let scope = &self.undo.history.header.scope;
        let git_dir = |path: &Path| scope.git_dir_of(path).map(|(git_dir, _)| git_dir.to_owned());
        let conflicts = self.left.keys().filter(|path| scope.git_part(path) == Some(GitPart::RefOrIndex));
        let mut moved_on: BTreeSet<_> = conflicts.filter_map(|path| git_dir(path)).collect();
        // A repository that the run made goes as a whole, or stays whole.
        let is_removed = |step: &&Step| step.current.is_directory() && !step.target.is_directory();
        let removed: BTreeSet<_> = self.steps.values().filter(is_removed).map(|step| step.path.clone()).collect();
        for directory in &removed {
            moved_on.extend(git_dir(directory).filter(|it| removed.contains(it) && self.keeps_entries(directory)));
        }
        self.leave_if(|step| git_dir(&step.path).filter(|it| moved_on.contains(it)).map(|_| Reason::RepositoryMovedOn));

        // A repository that stays only gains objects and reflog entries, so that no commit is lost.
        let size = |state: &State| state.content().map(|content| content.size);
        self.steps.retain(|path, step| match scope.git_part(path) {
            _ if git_dir(path).is_none_or(|git_dir| removed.contains(&git_dir)) => true,
            Some(GitPart::Object) => !step.target.is_absent(),
            Some(GitPart::Reflog) => size(&step.target) > size(&step.current),
            _ => true,
        });
        // git's other files, such as `FETCH_HEAD`, are not worth a word.
        self.left.retain(|path, _| {
            scope.git_part(path).is_none_or(|part| part == GitPart::RefOrIndex) || path.ends_with("config")
        });
    }

    /// Whether `directory` has an entry that no step removes.
    fn keeps_entries(&self, directory: &Path) -> bool {
        let stays = |entry: &PathBuf| self.steps.get(entry).is_none_or(|step| !step.target.is_absent());
        observe::entries(directory).iter().any(stays)
    }

    /// Leaves what has no directory to go into, and directories that would not be empty.
    fn check_directories(&mut self) {
        let paths: Vec<_> = self.steps.keys().cloned().collect();
        for path in paths.iter().rev() {
            let step = &self.steps[path];
            if step.current.is_directory() && step.replaces() && self.keeps_entries(path) {
                let reason = if step.target.is_absent() {
                    Reason::NotEmpty
                } else {
                    Reason::Failed("a directory with other files is in its place".into())
                };
                self.steps.remove(path);
                self.left.insert(path.clone(), reason);
            }
        }
        for path in paths {
            let Some(parent) =
                path.parent().filter(|_| self.steps.get(&path).is_some_and(|step| !step.target.is_absent()))
            else {
                continue;
            };
            let has_directory = match self.steps.get(parent) {
                Some(step) => step.target.is_directory(),
                None => observe::status(parent)
                    .map_or_else(|errno| !crate::no_follow::is_missing(errno), |it| it.is_directory()),
            };
            if !has_directory {
                self.steps.remove(&path);
                self.left.insert(path, Reason::DirectoryGone);
            }
        }
    }
}
