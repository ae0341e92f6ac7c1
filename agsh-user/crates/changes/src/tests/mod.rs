//! Properties of the whole crate, over random sequences of file operations.

mod operations;

use std::collections::BTreeMap;
use std::io::Write as _;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use agsh_jobs::changes::{Request, Selection, ToRecorder};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use crate::evidence::{Evidence, LogReader};
use crate::history::History;
use crate::journal::Journal;
use crate::recorder::{Baseline, Recorder};
use crate::scope::Scope;
use crate::settings::Settings;
use crate::store::Store;
use crate::tests::operations::{Node, Operation, Snapshot, call, snapshot};
use crate::undo::{self, Undo};
use crate::{patch, report};

const RUN: &str = "run";

struct NoLog;

impl LogReader for NoLog {
    fn evidence(&self, _: &str) -> anyhow::Result<Evidence> {
        Ok(Evidence::default())
    }
}

/// A run that has ended.
struct Recorded {
    top: TempDir,
    workspace: PathBuf,
    store: Arc<Store>,
    /// The tree before each call, and then the last.
    moments: Vec<Snapshot>,
}

impl Recorded {
    fn new(before: &[Operation], calls: &[Vec<Operation>], is_watched: bool) -> Self {
        // Each undo syncs its file system, which takes no time in memory.
        let top = tempfile::tempdir_in("/dev/shm").unwrap();
        let workspace = top.path().join("workspace");
        let outside = top.path().join("outside");
        std::fs::create_dir(&workspace).unwrap();
        std::fs::create_dir(&outside).unwrap();
        std::fs::write(outside.join("a"), "not the run's").unwrap();
        let store = Arc::new(Store::open(top.path().join("store"), Settings::default()).unwrap());
        let scope = Scope { workspace: workspace.clone(), top: workspace.clone(), ..Scope::default() };
        let baseline = || Baseline::take(Arc::clone(&store), scope.clone(), &mut |_, _| {}).unwrap();
        // The run starts from the tree that an earlier start has left in the store.
        for (index, operation) in before.iter().enumerate() {
            operation.apply(&workspace, &outside);
            if index == before.len() / 2 {
                baseline();
            }
        }
        let mut baseline = baseline();
        if !is_watched {
            baseline.stop_watching();
        }
        let mut recorder =
            Recorder::new(Arc::clone(&store), scope, RUN.into(), Vec::new(), Box::new(NoLog), Some(baseline)).unwrap();
        let mut tell = |request| recorder.answer(ToRecorder { request, running_jobs: None }).unwrap();
        let mut moments = vec![snapshot(&workspace)];
        for (call_id, operations) in (1..).zip(calls) {
            tell(Request::CallBegins {
                run: RUN.into(),
                call_id,
                verb: "exec_command".into(),
                text: String::new(),
                target: String::new(),
            });
            for operation in operations {
                operation.apply(&workspace, &outside);
            }
            tell(Request::CallEnds { run: RUN.into(), call_id, job_id: None });
            moments.push(snapshot(&workspace));
        }
        recorder.finish().unwrap();
        Self { top, workspace, store, moments }
    }

    fn history(&self, id: &str) -> History {
        History::new(Journal::read(&self.store.find(id).unwrap()).unwrap(), Evidence::default())
    }

    /// Undoes the run or the undo `id`, and records that as `undo_id`. Returns whether there was anything to do.
    fn undo(&self, id: &str, before: Option<usize>, undo_id: &str) -> bool {
        let history = self.history(id);
        let selection = Selection { before: before.map(|call| call.to_string()), ..Selection::default() };
        let earlier = undo::earlier_undos(&self.store, &history).unwrap();
        let undo =
            Undo { store: &self.store, history: &history, run: id, selection: &selection, earlier, force: false };
        let done = undo::apply_and_record(&undo, &undo::plan(&undo).unwrap(), undo_id).unwrap();
        assert!(done.left.is_empty(), "{:?}", done.left);
        !done.steps.is_empty()
    }
}

/// Leaves what git keeps: links, contents, and whether a file is executable.
fn as_git_sees(tree: &Snapshot) -> BTreeMap<&Path, (bool, bool, &[u8])> {
    let mut seen = BTreeMap::new();
    for (path, node) in tree {
        match node {
            Node::File(mode, bytes) => seen.insert(path.as_path(), (false, mode & 0o100 != 0, bytes.as_slice())),
            Node::Link(target) => seen.insert(path.as_path(), (true, false, target.as_os_str().as_encoded_bytes())),
            Node::Directory(_) | Node::Pipe(_) => None,
        };
    }
    seen
}

fn calls() -> impl Strategy<Value = Vec<Vec<Operation>>> {
    prop::collection::vec(call(), 1..8)
}

fn history_before() -> impl Strategy<Value = Vec<Operation>> {
    prop::collection::vec(any::<Operation>(), 0..24)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 192, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn undoing_to_any_call_gives_the_tree_of_that_moment(before in history_before(), calls in calls(), is_watched: bool) {
        let run = Recorded::new(&before, &calls, is_watched);
        let outside = snapshot(&run.top.path().join("outside"));
        for call in 1..=calls.len() {
            let id = format!("back{call}");
            let has_changed = run.undo(RUN, Some(call), &id);
            prop_assert_eq!(&snapshot(&run.workspace), &run.moments[call - 1], "before call {}", call);
            if has_changed {
                run.undo(&id, None, &format!("forth{call}"));
            }
            prop_assert_eq!(&snapshot(&run.workspace), &run.moments[calls.len()], "after undoing undo {}", call);
        }
        for call in (1..=calls.len()).rev() {
            run.undo(RUN, Some(call), &format!("step{call}"));
            prop_assert_eq!(&snapshot(&run.workspace), &run.moments[call - 1], "step by step, before call {}", call);
        }
        prop_assert_eq!(snapshot(&run.top.path().join("outside")), outside);
    }

    #[test]
    fn git_applies_the_patch_and_gets_what_the_run_left(before in history_before(), calls in calls()) {
        let run = Recorded::new(&before, &calls, true);
        let history = run.history(RUN);
        let file_patch = |net: &report::NetChange<'_>| {
            patch::file_patch(&run.store, net.path.strip_prefix(&run.workspace).unwrap(), net.before, net.after).unwrap()
        };
        let patch: Vec<u8> = report::net_changes(&history, RUN).iter().flat_map(file_patch).collect();
        run.undo(RUN, None, "back");
        // A checkout has no pipes and no empty directories, which would be in git's way.
        for (path, node) in run.moments[0].iter().rev() {
            let path = run.workspace.join(path);
            let _ = if matches!(node, Node::Pipe(_)) { std::fs::remove_file(path) } else { std::fs::remove_dir(path) };
        }
        let mut git = Command::new("git");
        git.args(["apply", "--allow-empty", "--whitespace=nowarn"]).current_dir(&run.workspace).env_clear();
        let mut git = git.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        git.stdin.take().unwrap().write_all(&patch).unwrap();
        let done = git.wait_with_output().unwrap();
        prop_assert!(done.status.success(), "{}\n{}", done.stderr.escape_ascii(), patch.escape_ascii());
        let patched = snapshot(&run.workspace);
        prop_assert_eq!(as_git_sees(&patched), as_git_sees(&run.moments[calls.len()]));
    }
}
