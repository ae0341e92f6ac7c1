use std::collections::BTreeMap;
use std::path::Path;

use agsh_api::proto::ChangeSummary;
use agsh_common::event::{Action, Cause, Record};
use agsh_common::rights::Rights;
use agsh_common::run::Share;
use agsh_jobs::changes::fingerprint;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zerocopy::FromZeros as _;

use crate::allowance::{IN_A_ROW, INTERVAL_NANOS};
use crate::directories::RENAME_NANOS;
use crate::{Bursts, Summarizer};

const RUN: u64 = 1;
const OTHER_RUN: u64 = 2;
const PATH: &str = "(a|b|new)(/(a|b)){0,2}";

/// A record with its name, as the kernel writes them.
type Event = (Record, Vec<u8>);

fn event(run: u64, action: Action, need: Rights, path: &str) -> Event {
    let mut record = Record { run, need, action: action as u8, pid: 7, ..Record::new_zeroed() };
    (record.flags, record.cause, record.address.low) = (Record::PATH, Cause::Rules as u8, 7);
    (record, path.rsplit('/').flat_map(|name| name.bytes().chain(*b"/")).collect())
}

fn mkdir(path: &str) -> Event {
    event(RUN, Action::Create, Rights::WRITE_DIR, path)
}

fn create(path: &str) -> Event {
    event(RUN, Action::Create, Rights::WRITE, path)
}

fn rename(run: u64, from: &str, to: &str) -> [Event; 2] {
    [event(run, Action::RenameFrom, Rights::REMOVE, from), event(run, Action::RenameTo, Rights::WRITE, to)]
}

fn is_summed(summarizer: &mut Summarizer, (record, name): &Event) -> bool {
    summarizer.treat(record, name, true).is_some()
}

/// Returns a summarizer for which both runs have used up their exact events, and [`RUN`] has made `new`.
fn in_a_flood() -> Summarizer {
    let mut summarizer = Summarizer::default();
    for (run, directory) in [(RUN, "new"), (OTHER_RUN, "theirs")] {
        assert!(!is_summed(&mut summarizer, &event(run, Action::Create, Rights::WRITE_DIR, directory)));
        let file = event(run, Action::Create, Rights::WRITE, &format!("{directory}/file"));
        assert!((0..IN_A_ROW).all(|_| !is_summed(&mut summarizer, &file)));
    }
    summarizer
}

fn sums_after(events: &[Event], path: &str) -> bool {
    let mut summarizer = in_a_flood();
    for event in events {
        is_summed(&mut summarizer, event);
    }
    is_summed(&mut summarizer, &create(path))
}

#[test]
fn only_changes_beneath_a_new_directory_are_summed_up() {
    for path in ["new/a", "new/a/b", "new/.gitignore"] {
        assert!(sums_after(&[], path), "{path}");
    }
    for path in ["old", "new", "newer/a", "theirs/a", "new/.git/HEAD", "new/bare.git/objects/a"] {
        assert!(!sums_after(&[], path), "{path}");
    }
}

#[test]
fn execs_denials_reads_links_and_other_devices_stay_exact() {
    let (record, name) = create("new/a");
    let others = [
        Record { action: Action::Exec as u8, need: Rights::EXEC, ..record },
        Record { action: Action::Open as u8, need: Rights::READ, ..record },
        Record { action: Action::LinkFrom as u8, ..record },
        Record { action: Action::Link as u8, ..record },
        Record { flags: Record::PATH | Record::DENIED, ..record },
        Record { flags: Record::PATH | Record::CUT, ..record },
        Record { detail: 1, ..record },
    ];
    for other in others {
        assert!(!is_summed(&mut in_a_flood(), &(other, name.clone())), "{}", other.action);
    }
    assert!(in_a_flood().treat(&record, &name, false).is_none());
}

#[test]
fn a_directory_is_forgotten_once_something_comes_into_it() {
    let exchange =
        |a, b| [event(RUN, Action::RenameFrom, Rights::REMOVE | Rights::WRITE, a), rename(RUN, a, b)[1].clone()];
    let link = |a, b| [event(RUN, Action::LinkFrom, Rights::WRITE, a), event(RUN, Action::Link, Rights::WRITE, b)];
    for arrival in [
        rename(RUN, "old", "new/b"),
        rename(RUN, "old", "new"),
        rename(OTHER_RUN, "theirs/a", "new/b"),
        exchange("new/b", "old"),
        exchange("old", "new/b"),
        link("old", "new/b"),
    ] {
        assert!(!sums_after(&arrival, "new/a"));
    }
    // The first event of a rename can be lost.
    assert!(!sums_after(&rename(RUN, "new/b", "new/c")[1..], "new/a"));
    for own in [rename(RUN, "new/b", "new/c"), rename(RUN, "new/b", "out"), link("new/b", "new/c")] {
        assert!(sums_after(&own, "new/a"));
    }
}

#[test]
fn a_directory_is_forgotten_when_it_goes_or_its_run_ends() {
    assert!(sums_after(&[mkdir("old/new")], "old/new/a"));
    for gone in [event(RUN, Action::Remove, Rights::REMOVE, "old/new"), rename(RUN, "old", "moved")[0].clone()] {
        assert!(!sums_after(&[mkdir("old/new"), gone], "old/new/a"));
    }
    let mut summarizer = in_a_flood();
    summarizer.forget_run(RUN);
    assert!((0..2 * IN_A_ROW).all(|_| !is_summed(&mut summarizer, &create("new/a"))));
}

#[test]
fn slow_changes_stay_exact_and_a_flood_of_events_is_limited() {
    let (mut summarizer, (record, name)) = (in_a_flood(), create("new/a"));
    let at = |step| (Record { time_nanos: step * INTERVAL_NANOS, ..record }, name.clone());
    assert!((1..100).all(|step| !is_summed(&mut summarizer, &at(step))));

    let mut summarizer = Summarizer::default();
    assert!((0..Share::ALLOWED_RATE).all(|_| summarizer.admits(&record)));
    assert!(!summarizer.admits(&record));
    assert!(summarizer.admits(&Record { flags: Record::DENIED, ..record }));
    assert!(summarizer.admits(&Record { time_nanos: 1_000_000_000, ..record }));
}

#[test]
fn a_directory_is_not_new_where_another_may_be_arriving() {
    let arrival = event(OTHER_RUN, Action::RenameTo, Rights::WRITE_DIR, "a");
    assert!(!sums_after(&[arrival.clone(), mkdir("a/b")], "a/b/c"));
    assert!(sums_after(&[arrival.clone(), mkdir("b")], "b/c"));
    let (record, name) = mkdir("a/b");
    assert!(sums_after(&[arrival.clone(), (Record { time_nanos: RENAME_NANOS, ..record }, name)], "a/b/c"));
    assert!(!sums_after(&[vec![arrival; 257], vec![mkdir("b")]].concat(), "b/c"));
}

#[test]
fn a_directory_is_forgotten_after_another_runs_change_an_old_event_or_a_loss() {
    assert!(!sums_after(&[event(OTHER_RUN, Action::Create, Rights::WRITE, "new/b")], "new/a"));
    let [_, (record, name)] = rename(OTHER_RUN, "old", "new/b");
    let mut summarizer = in_a_flood();
    summarizer.pass_over(&record, &name);
    assert!(!is_summed(&mut summarizer, &create("new/a")));
    let mut summarizer = in_a_flood();
    summarizer.note_loss();
    assert!(!is_summed(&mut summarizer, &create("new/a")));
}

#[test]
fn no_event_is_in_order_until_those_that_came_early_are_passed() {
    let mut summarizer = Summarizer::default();
    let events = [(1, false), (5, true), (3, true), (2, false), (4, false), (6, false)];
    let in_order = events.map(|(position, is_ahead)| summarizer.is_in_order(position, is_ahead));
    assert_eq!(in_order, [true, false, false, false, false, true]);
}

/// Returns the name and the summary of each burst, for a directory in the workspace.
fn bursts(events: &[Event]) -> Vec<(String, ChangeSummary)> {
    let (mut summarizer, mut bursts) = (in_a_flood(), Bursts::default());
    for (record, name) in events {
        match summarizer.treat(&Record { time_nanos: 0, ..*record }, name, true) {
            Some(change) => bursts.add(record, name, change, || Some(())),
            None => bursts.interrupt(record, name),
        }
    }
    let described = bursts.into_vec().into_iter().map(|(burst, ())| {
        (
            String::from_utf8(burst.record().1.into()).unwrap(),
            burst.summary(Some(Path::new("new")), |path| path == b"secret"),
        )
    });
    described.collect()
}

#[test]
fn a_summary_counts_all_changes_and_names_those_that_undo_keeps() {
    let [from, to] = rename(RUN, "new/a/b", "new/c");
    let changed = event(RUN, Action::SetAttributes, Rights::WRITE, "new/a/b");
    let removed = event(RUN, Action::Remove, Rights::REMOVE, "new/node_modules/x");
    let mut moved_paths = vec![fingerprint(b"a/b"), fingerprint(b"c")];
    moved_paths.sort_unstable();
    let summary =
        ChangeSummary { created: 2, changed: 1, moved: 1, removed: 1, paths: vec![fingerprint(b"a/b")], moved_paths };
    assert_eq!(
        bursts(&[create("new/a/b"), create("new/secret"), changed, from, to, removed]),
        [("new/".into(), summary)]
    );
    assert_eq!(bursts(&[create("new/a")])[0].0, "a/new/");
}

#[test]
fn a_burst_ends_with_its_process_its_program_or_its_time() {
    let (record, name) = create("new/a");
    let count = |between: Record| bursts(&[create("new/a"), (between, name.clone()), create("new/a")]).len();
    assert_eq!(count(record), 1);
    assert_eq!(count(Record { pid: 8, ..record }), 3);
    assert_eq!(count(Record { action: Action::Exec as u8, need: Rights::EXEC, ..record }), 2);
    assert_eq!(count(Record { time_nanos: INTERVAL_NANOS, ..record }), 3);
}

/// A file system in which each path has the run that made its file, or 0 for a file that was there before.
struct Model(BTreeMap<String, u64>);

impl Model {
    fn take(&mut self, top: &str) -> Vec<(String, u64)> {
        let taken = self.0.extract_if(.., |path, _| Path::new(path).starts_with(top));
        taken.map(|(path, maker)| (path[top.len()..].into(), maker)).collect()
    }

    fn put(&mut self, top: &str, files: Vec<(String, u64)>) {
        self.0.extend(files.into_iter().map(|(rest, maker)| (format!("{top}{rest}"), maker)));
    }

    /// Returns the events of an operation, if it is possible. With `fails`, it fails after the hooks have allowed it.
    fn apply(&mut self, (run, kind, a, b, fails): &(u64, u8, String, String, bool)) -> Vec<Event> {
        let has = |path: &str| self.0.contains_key(path);
        let has_parent = |path: &str| path.rsplit_once('/').is_none_or(|(parent, _)| has(parent));
        let can_move = has(a) && has_parent(b) && !Path::new(a).starts_with(b) && !Path::new(b).starts_with(a);
        let (events, from_a, from_b) = match kind {
            0 | 1 if !has(a) && has_parent(a) => {
                self.0.extend((!fails).then(|| (a.clone(), *run)));
                return vec![event(*run, Action::Create, Rights::WRITE_DIR, a)];
            }
            2 if has(a) => (vec![event(*run, Action::Remove, Rights::REMOVE, a)], None, Some(b)),
            3 | 4 if can_move => (rename(*run, a, b).into(), Some(b), None),
            5 if can_move && has(b) => {
                let from = event(*run, Action::RenameFrom, Rights::REMOVE | Rights::WRITE, a);
                (vec![from, rename(*run, a, b)[1].clone()], Some(b), Some(a))
            }
            _ => return Vec::new(),
        };
        if !fails {
            let moved = [(self.take(a), from_a), (self.take(b), from_b)];
            for (files, to) in moved {
                if let Some(to) = to {
                    self.put(to, files);
                }
            }
        }
        events
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_operations_get_a_change_to_a_file_from_before_summed_up(
        operations in prop::collection::vec((RUN..=OTHER_RUN, 0..6_u8, PATH, PATH, prop::bool::weighted(0.2)), 0..40),
    ) {
        let mut summarizer = in_a_flood();
        let mut model = Model([("a", 0), ("a/a", 0), ("new", RUN)].map(|(path, maker)| (path.into(), maker)).into());
        for operation in operations {
            for event in model.apply(&operation) {
                is_summed(&mut summarizer, &event);
            }
                        for (path, _) in model.0.iter().filter(|(_, maker)| **maker == 0) {
                for run in [RUN, OTHER_RUN] {
                    prop_assert!(!is_summed(&mut summarizer, &event(run, Action::Open, Rights::WRITE, path)), "{path}");
                }
            }
        }
    }
}
