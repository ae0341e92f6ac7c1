//! Tracks chains of firings, in which each is caused by the run of the one before, so that triggers cannot loop
//! forever.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use agsh_base::sync::lock;
use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_ipc::run::Tier;
use agsh_ipc::unattended::DEPTH_LABEL;
use agsh_policy::{Access, Evaluator};

use crate::run::Run;
use crate::run_table::RunTable;

/// The longest chain of firings in which each is caused by the run of the one before.
pub(crate) const MAX_DEPTH: u32 = 3;
/// How long after a run's end a change to a file is still attributed to that run.
const ATTRIBUTION_WINDOW: Duration = Duration::from_secs(5);
/// How many paths of a batch of changes are checked. A larger batch is attributed to every triggered run of the user.
const MAX_TRACED: usize = 64;

/// The triggered runs that have just ended. Changes that they made to files may still be reported.
#[derive(Default)]
pub(crate) struct EndedRuns(Mutex<Vec<TriggeredRun>>);

/// What is needed to tell whether a triggered run could have changed a file.
struct TriggeredRun {
    uid: u32,
    depth: u32,
    evaluator: Arc<Evaluator>,
    /// The run's temporary directory. Set only in the Landlock tier, where it and `/dev/shm` are shared with the host.
    temporary: Option<PathBuf>,
    time: Instant,
}

/// Returns a run's depth from its labels: 0 unless a trigger started it or an ancestor. A child cannot change the
/// labels that it inherits.
pub(crate) fn depth_of(scope: &BTreeMap<String, String>) -> u32 {
    scope.get(DEPTH_LABEL).and_then(|depth| depth.parse::<u32>().ok()).map_or(0, |depth| depth.min(MAX_DEPTH))
}

impl TriggeredRun {
    fn of(run: &Run) -> Option<Self> {
        let record = run.record();
        let depth = depth_of(&record.scope);
        if depth == 0 {
            return None;
        }
        let temporary = (record.tier == Tier::Landlock).then(|| record.id.temporary_directory());
        Some(Self { uid: record.uid, depth, evaluator: run.context.evaluator(), temporary, time: Instant::now() })
    }

    fn may_write(&self, path: PathBuf) -> bool {
        let is_shared =
            self.temporary.as_ref().is_some_and(|own| path.starts_with(own) || path.starts_with("/dev/shm"));
        let decision = if is_shared {
            self.evaluator.decide(&Access::Path { path, need: Rights::WRITE })
        } else {
            self.evaluator.decide_on_host(&path, Rights::WRITE)
        };
        // A denied path counts too: a grant may have lifted the deny for a time, and the Landlock tier cannot enforce
        // every deny.
        decision.allowed || decision.by_deny
    }
}

impl EndedRuns {
    pub(crate) fn record_end(&self, run: &Run) {
        let mut ended = lock(&self.0);
        ended.retain(|run| run.time.elapsed() < ATTRIBUTION_WINDOW);
        ended.extend(TriggeredRun::of(run));
    }

    /// Returns the depth of a firing for changes to `paths`. The kernel does not say who changed a file, so a change is
    /// attributed to any triggered run that could have made it.
    pub(crate) fn depth_of_changes(&self, runs: &RunTable, uid: u32, paths: &[String]) -> u32 {
        let live: Vec<_> = runs.live().iter().filter_map(|run| TriggeredRun::of(run)).collect();
        let could_have = |run: &&TriggeredRun| {
            run.uid == uid
                && run.time.elapsed() < ATTRIBUTION_WINDOW
                && (paths.len() > MAX_TRACED || paths.iter().any(|path| run.may_write(text::to_path(path))))
        };
        lock(&self.0).iter().chain(&live).filter(could_have).map(|run| run.depth).max().unwrap_or(0) + 1
    }
}
