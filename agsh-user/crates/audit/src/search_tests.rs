//! A search through the index finds exactly what a scan of the log does.

use std::collections::BTreeMap;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Denial, Event, HttpRequest, KernelAllowed, KernelDenied, RunEnded};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::strategy::ValueTree as _;
use proptest::test_runner::TestRunner;
use tempfile::TempDir;

use crate::filter::Filter;
use crate::index::SEGMENT_EVENTS;
use crate::log::Log;
use crate::terms;

const EVENTS: u64 = 2 * SEGMENT_EVENTS + 300;
const TARGETS: &[&str] = &["/a/b/c", "/a/bc", "/d/c", "https://one.test:8443/a/b?c=*", "one.test:22", "[::1]:80"];
const WANTED: &[&str] = &["/", "/a", "/a/b", "c", "one.test", "one.test:22", "https://one.test:8443/a", "::1", "/x"];
const KINDS: &[&str] = &["kernel_allowed", "kernel_denied", "http_request", "run_ended"];

fn labels() -> impl Strategy<Value = BTreeMap<String, String>> {
    prop::collection::btree_map("[ab]", "[xy]", 0..=2)
}

fn event() -> impl Strategy<Value = Event> {
    let kind = (0..100, select(TARGETS), prop::bool::weighted(0.2)).prop_map(|(which, target, is_marked)| {
        let denial = Denial { target: target.into(), ..Denial::default() };
        match which {
            0 => Kind::RunEnded(RunEnded::default()),
            1..10 => {
                Kind::KernelDenied(KernelDenied { denial: Some(denial), quiet: is_marked, ..KernelDenied::default() })
            }
            10..20 => Kind::HttpRequest(HttpRequest {
                url: target.into(),
                denial: is_marked.then_some(denial),
                ..HttpRequest::default()
            }),
            _ => Kind::KernelAllowed(KernelAllowed {
                target: target.into(),
                would_deny: is_marked.then(|| denial.into()),
                ..KernelAllowed::default()
            }),
        }
    });
    ("[pqr]", 0..3_u32, labels(), kind).prop_map(|(run_id, uid, scope, kind)| Event {
        run_id,
        uid,
        scope,
        kind: Some(kind),
        ..Event::default()
    })
}

fn filter() -> impl Strategy<Value = Filter> {
    let time = prop::option::of((0..EVENTS.cast_signed(), 0..EVENTS.cast_signed()));
    let who = (prop::option::of("[pqs]"), prop::option::of(0..4_u32), labels());
    let what = (subsequence(KINDS, 0..=2), prop::option::of(select(WANTED)), any::<bool>());
    (0..EVENTS, time, who, what).prop_map(|(from_seq, time, (run_id, uid, labels), (kinds, target, denied))| Filter {
        from_seq: from_seq.saturating_sub(EVENTS / 2),
        time: time.map(|(start, length)| start..start + length),
        kinds: kinds.into_iter().map(Into::into).collect(),
        target: target.map(Into::into),
        run_id,
        uid,
        labels,
        denied,
    })
}

#[tokio::test]
async fn a_search_finds_what_a_scan_does_with_any_part_of_the_index() {
    let mut runner = TestRunner::deterministic();
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("log.sqlite");
    let mut log = Log::open(&path).unwrap();
    let events = event();
    // The clock steps back now and then.
    let timed = |seq: i64| Event {
        time_unix_nano: 1 + seq - seq % 7 * 500 % (seq + 1),
        ..events.new_tree(&mut runner).unwrap().current()
    };
    log.append((0..EVENTS.cast_signed()).map(timed).collect()).await.unwrap();
    let all = log.read(&Filter::default(), usize::MAX).unwrap();

    let mut found = 0;
    let mut check = |log: &Log| {
        for _ in 0..40 {
            let filter = filter().new_tree(&mut runner).unwrap().current();
            let expected = all.iter().filter(|event| event.seq >= filter.from_seq && filter.matches(event));
            let searched = log.read(&filter, usize::MAX).unwrap();
            assert!(searched.iter().eq(expected), "{filter:?}");
            found += searched.len();
        }
    };
    let mut next = 0;
    check(&log);
    while log.extend_index(&mut next).unwrap() {
        check(&log);
    }
    assert_eq!(next, 2);

    let index = log.index_path();
    drop(log);
    for suffix in ["", "-wal"] {
        std::fs::write(format!("{}{suffix}", index.display()), "damaged").unwrap();
    }
    log = Log::open(&path).unwrap();
    check(&log);
    assert!(log.extend_index(&mut 0).unwrap());
    assert!(found > 1000);
}

#[test]
fn a_target_is_found_by_whole_parts_only() {
    assert_eq!(terms::of_target("/a/bc"), ["/a/bc", "/", "/a", "bc"]);
    let url = "https://one.test:8443/a?b=*";
    assert_eq!(
        terms::of_target(url),
        [url, "https://one.test:8443", "https://one.test:8443/a", "one.test:8443", "one.test"]
    );
    assert!(terms::of_target("[::1]:80").contains(&"::1"));
}
