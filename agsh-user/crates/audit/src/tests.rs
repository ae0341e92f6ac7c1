use std::os::unix::fs::PermissionsExt as _;
use std::path::PathBuf;

use agsh_api::constants::MAX_EVENT_BYTES;
use agsh_api::proto::event::Kind;
use agsh_api::proto::{CallStarted, Event, LogPruned, RunEnded};
use agsh_base::hash;
use rusqlite::Connection;
use tempfile::TempDir;

use crate::error::Error;
use crate::filter::Filter;
use crate::log::Log;
use crate::{sqlite, writer};

fn call(run_id: &str, uid: u32, target: &str) -> Event {
    let kind = Some(Kind::CallStarted(CallStarted { target: target.into(), ..CallStarted::default() }));
    Event { run_id: run_id.into(), uid, kind, ..Event::default() }
}

fn end(run_id: &str, uid: u32) -> Event {
    Event { kind: Some(Kind::RunEnded(RunEnded::default())), ..call(run_id, uid, "") }
}

fn temporary_log_path() -> (TempDir, PathBuf) {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("log.sqlite");
    (dir, path)
}

async fn five_events(path: &std::path::Path) -> Log {
    let log = Log::open(path).unwrap();
    log.append(vec![call("a", 1, "x"), call("b", 2, "y"), call("a", 1, "z"), end("a", 1), end("b", 2)]).await.unwrap();
    log
}

fn seqs(log: &Log, filter: &Filter) -> Vec<u64> {
    log.read(filter, usize::MAX).unwrap().iter().map(|event| event.seq).collect()
}

#[tokio::test]
async fn events_are_numbered_timed_and_chained_across_a_restart() {
    let (_dir, path) = temporary_log_path();
    drop(five_events(&path).await);
    let log = Log::open(&path).unwrap();
    log.append(vec![Event { seq: 99, time_unix_nano: 5, hash: "forged".into(), ..end("c", 3) }]).await.unwrap();

    let events = log.read(&Filter::default(), 10).unwrap();
    assert_eq!(seqs(&log, &Filter::default()), [1, 2, 3, 4, 5, 6]);
    assert!(events[0].time_unix_nano > 5);
    assert_eq!(events[5].time_unix_nano, 5);
    let mut hash = vec![0; 32];
    for event in &events {
        let body = prost::Message::encode_to_vec(&Event { hash: String::new(), ..event.clone() });
        hash = hash::sha256(&[&[hash, body].concat()]).to_vec();
        assert_eq!(event.hash, hex::encode(&hash));
    }
    let report = log.verify(None, None).unwrap();
    assert_eq!((report.intact, report.head_seq, report.head_hash), (true, 6, hex::encode(hash)));
}

#[tokio::test]
async fn a_deferred_event_goes_ahead_of_the_next_or_else_is_committed_alone() {
    let (_dir, path) = temporary_log_path();
    let log = Log::open(&path).unwrap();
    log.append_during(call("a", 1, "quick"), log.append(vec![end("a", 1)])).await.unwrap().unwrap();
    let mut committed = log.committed();
    let slow_work = async { committed.wait_for(|&seq| seq == 3).await.is_ok() };
    assert!(log.append_during(call("a", 1, "slow"), slow_work).await.unwrap());
    let events = log.read(&Filter::default(), 10).unwrap();
    let kinds: Vec<_> = events.iter().map(|event| event.kind.as_ref().unwrap().name()).collect();
    assert_eq!(kinds, ["call_started", "run_ended", "call_started"]);
    let too_large = log.append_during(call("a", 1, &"x".repeat(MAX_EVENT_BYTES)), std::future::pending::<()>());
    assert!(matches!(too_large.await, Err(Error::TooLarge { .. })));
}

#[tokio::test]
async fn only_the_owner_can_read_the_files() {
    let (dir, path) = temporary_log_path();
    let _log = five_events(&path).await;
    let modes =
        std::fs::read_dir(dir.path()).unwrap().map(|file| file.unwrap().metadata().unwrap().permissions().mode());
    assert_eq!(modes.map(|mode| mode & 0o777).collect::<Vec<_>>(), [0o600; 4]);
}

#[tokio::test]
async fn an_insert_builds_no_temporary_table() {
    let (_dir, path) = temporary_log_path();
    let _log = five_events(&path).await;
    let db = Connection::open(&path).unwrap();
    let mut program = db.prepare(&format!("EXPLAIN {}", writer::INSERT)).unwrap();
    let steps = program.query_map([0; 6], |step| step.get("opcode")).unwrap().map(Result::unwrap);
    let opening: Vec<String> = steps.filter(|name: &String| name.starts_with("Open")).collect();
    assert_eq!(opening, ["OpenWrite"; 4], "the table and its three indexes");
}

#[tokio::test]
async fn filters_combine() {
    let (_dir, path) = temporary_log_path();
    let log = five_events(&path).await;
    let all = Filter::default;
    assert_eq!(seqs(&log, &Filter { from_seq: 4, ..all() }), [4, 5]);
    assert_eq!(seqs(&log, &Filter { from_seq: u64::MAX, ..all() }), [0; 0]);
    assert_eq!(seqs(&log, &Filter { run_id: Some("a".into()), ..all() }), [1, 3, 4]);
    assert_eq!(seqs(&log, &Filter { run_id: Some("a".into()), uid: Some(2), ..all() }), [0; 0]);
    assert_eq!(seqs(&log, &Filter { uid: Some(2), kinds: vec!["run_ended".into()], ..all() }), [5]);
    assert_eq!(
        seqs(&log, &Filter { from_seq: 3, kinds: vec!["run_ended".into(), "call_started".into()], ..all() }),
        [3, 4, 5]
    );
    assert_eq!(log.read(&all(), 2).unwrap().len(), 2);
    assert_eq!(log.last("a", "call_started").unwrap().unwrap().seq, 3);
    assert_eq!(log.last("a", "run_started").unwrap(), None);
}

#[tokio::test]
async fn concurrent_appends_are_not_interleaved() {
    let (_dir, path) = temporary_log_path();
    let log = Log::open(&path).unwrap();
    let mut tasks = tokio::task::JoinSet::new();
    for uid in 0..600 {
        let log = log.clone();
        tasks.spawn(async move { log.append(vec![call("r", uid, ""), end("r", uid)]).await.unwrap() });
    }
    tasks.join_all().await;
    let events = log.read(&Filter::default(), usize::MAX).unwrap();
    assert_eq!(events.len(), 1200);
    assert!(events.chunks(2).all(|pair| pair[0].uid == pair[1].uid));
    let report = log.verify(None, None).unwrap();
    assert_eq!((report.intact, report.events), (true, 1200));
}

#[tokio::test]
async fn a_page_is_bounded_in_bytes() {
    let (_dir, path) = temporary_log_path();
    let log = Log::open(&path).unwrap();
    log.append(vec![call("a", 1, &"x".repeat(40_000)); 3]).await.unwrap();
    let mut cursor = Filter::default();
    assert_eq!((log.page(&mut cursor, 3).unwrap().len(), cursor.from_seq), (2, 3));
    assert_eq!((log.page(&mut cursor, 3).unwrap().len(), cursor.from_seq), (1, 4));
}

#[tokio::test]
async fn a_failed_commit_writes_nothing_and_leaves_the_chain_intact() {
    let (_dir, path) = temporary_log_path();
    let log = five_events(&path).await;
    log.append_with(vec![], vec![("ring".into(), Some(u64::MAX))]).await.unwrap();
    let db = Connection::open(&path).unwrap();
    db.execute_batch("CREATE TRIGGER full BEFORE UPDATE ON head BEGIN SELECT raise(ABORT, 'no room'); END").unwrap();
    let error = log.append_with(vec![end("c", 3)], vec![("ring".into(), None)]).await.unwrap_err();
    assert_eq!(error.to_string(), "cannot write the log: no room");
    assert_eq!((log.mark("ring").unwrap(), *log.committed().borrow()), (u64::MAX, 5));

    db.execute_batch("DROP TRIGGER full").unwrap();
    log.append_with(vec![end("c", 3)], vec![("ring".into(), None)]).await.unwrap();
    assert_eq!(log.mark("ring").unwrap(), 0);
    let report = log.verify(None, None).unwrap();
    assert_eq!((report.intact, report.events), (true, 6));
}

#[tokio::test]
async fn an_event_that_is_too_large_or_has_no_kind_is_refused() {
    let (_dir, path) = temporary_log_path();
    let log = Log::open(&path).unwrap();
    let sized = |bytes| vec![call("a", 1, &"x".repeat(bytes))];
    assert!(matches!(log.append(sized(MAX_EVENT_BYTES)).await, Err(Error::TooLarge { .. })));
    assert!(matches!(log.append(vec![Event::default()]).await, Err(Error::NoKind)));
    assert!(log.verify(None, None).unwrap().intact);
    log.append(sized(MAX_EVENT_BYTES - 100)).await.unwrap();
    assert_eq!(seqs(&log, &Filter::default()), [1]);
}

#[tokio::test]
async fn verify_names_the_first_event_that_was_tampered_with() {
    let swap = "UPDATE events SET seq = 9 WHERE seq = 2; UPDATE events SET seq = 2 WHERE seq = 4;
                UPDATE events SET seq = 4 WHERE seq = 9";
    for (edit, seq, problem) in [
        ("UPDATE events SET body = CAST(body || x'2a0141' AS BLOB) WHERE seq >= 3", 3, "hash does not follow"),
        ("UPDATE events SET body = x'ff' WHERE seq = 2", 2, "not an event"),
        ("UPDATE events SET hash = x'00' WHERE seq = 4", 4, "hash does not follow"),
        ("UPDATE events SET run_id = 'b' WHERE seq = 3", 3, "run_id column"),
        ("UPDATE events SET uid = 7 WHERE seq = 1", 1, "uid column"),
        ("UPDATE events SET kind = 'x' WHERE seq = 5", 5, "kind column"),
        ("DELETE FROM events WHERE seq = 1", 1, "missing"),
        ("DELETE FROM events WHERE seq = 3", 3, "missing"),
        ("DELETE FROM events WHERE seq > 3", 4, "cut short"),
        ("DELETE FROM events", 1, "cut short"),
        ("INSERT INTO events SELECT 0, run_id, uid, kind, body, hash FROM events WHERE seq = 1", 1, "event 0 is in"),
        (swap, 2, "holds event 4"),
        ("UPDATE head SET seq = 4", 5, "past the recorded end"),
        ("UPDATE head SET hash = zeroblob(32)", 5, "hash recorded"),
        ("DELETE FROM head", 6, "gone or damaged"),
    ] {
        let (_dir, path) = temporary_log_path();
        let log = five_events(&path).await;
        assert!(log.verify(None, None).unwrap().intact);
        Connection::open(&path).unwrap().execute_batch(edit).unwrap();
        let report = log.verify(None, None).unwrap();
        assert_eq!((report.intact, report.broken_seq), (false, seq), "{edit}");
        assert!(report.problem.contains(problem), "{edit}: {}", report.problem);
    }
}

async fn prune(log: &Log, through_seq: u64, spared: &[u64]) {
    let mut pruned = LogPruned { through_seq, ..LogPruned::default() };
    let spared = spared.iter().copied().collect();
    log.attest(&mut pruned, &spared).unwrap();
    log.prune(pruned, spared).await.unwrap();
}

#[tokio::test]
async fn a_pruned_log_verifies_and_edits_to_it_are_detected() {
    for (edit, seq) in [
        ("SELECT 1", 0),
        ("DELETE FROM events WHERE seq = 4", 4),
        ("UPDATE events SET uid = 9 WHERE seq = 5", 5),
        ("DELETE FROM events WHERE seq = 1", 3),
        ("UPDATE events SET run_id = 'b' WHERE seq = 1", 3),
        ("INSERT INTO events SELECT 2, run_id, uid, kind, body, hash FROM events WHERE seq = 1", 3),
        ("DELETE FROM events WHERE seq = 7", 2),
    ] {
        let (_dir, path) = temporary_log_path();
        let log = five_events(&path).await;
        prune(&log, 2, &[1, 2]).await;
        prune(&log, 3, &[1]).await;
        assert_eq!(seqs(&log, &Filter::default()), [1, 4, 5, 6, 7]);
        Connection::open(&path).unwrap().execute_batch(edit).unwrap();
        let report = log.verify(None, None).unwrap();
        assert_eq!((report.intact, report.broken_seq), (seq == 0, seq), "{edit}: {}", report.problem);
    }
}

#[tokio::test]
async fn retention_records_an_edit_that_it_would_have_hidden() {
    let (_dir, path) = temporary_log_path();
    let log = five_events(&path).await;
    Connection::open(&path).unwrap().execute_batch("DELETE FROM events WHERE seq = 2").unwrap();
    prune(&log, 3, &[]).await;
    prune(&log, 6, &[]).await;
    let report = log.verify(None, None).unwrap();
    assert_eq!((report.intact, report.broken_seq), (false, 2));
    assert!(report.problem.starts_with("event 2 is missing"), "{}", report.problem);
}

#[tokio::test]
async fn a_head_from_an_export_must_be_on_the_chain() {
    let (_dir, path) = temporary_log_path();
    let log = five_events(&path).await;
    let events = log.read(&Filter::default(), 5).unwrap();
    let verify =
        |seq, of: usize| log.verify(Some((seq, hex::decode(&events[of - 1].hash).unwrap().try_into().unwrap())), None);
    let broken = |seq, of| verify(seq, of).unwrap().broken_seq;
    assert_eq!([broken(3, 3), broken(5, 5), broken(3, 4), broken(9, 5)], [0, 0, 3, 6]);
    prune(&log, 3, &[]).await;
    assert_eq!(broken(3, 4), 3);
    assert!([2, 3, 5].iter().all(|&seq| matches!(verify(seq as u64, seq), Err(Error::Pruned { earliest: 6, .. }))));
    let cut = hex::decode(&log.read(&Filter::default(), 3).unwrap()[2].hash).unwrap();
    assert!(log.verify(Some((6, cut.try_into().unwrap())), None).unwrap().intact);
}

#[tokio::test]
async fn truncation_is_still_detected_after_more_is_written() {
    let (_dir, path) = temporary_log_path();
    drop(five_events(&path).await);
    Connection::open(&path).unwrap().execute_batch("DELETE FROM events WHERE seq = 5").unwrap();
    let log = Log::open(&path).unwrap();
    log.append(vec![end("c", 3)]).await.unwrap();
    assert_eq!(log.verify(None, None).unwrap().broken_seq, 5);
}

#[tokio::test]
async fn a_read_gives_the_events_before_a_damaged_one_and_then_names_it() {
    let (_dir, path) = temporary_log_path();
    let log = five_events(&path).await;
    Connection::open(&path).unwrap().execute_batch("UPDATE events SET body = x'ff' WHERE seq = 3").unwrap();
    let mut cursor = Filter::default();
    assert_eq!(log.page(&mut cursor, 5).unwrap().len(), 2);
    assert!(matches!(log.page(&mut cursor, 5), Err(Error::Damaged { seq: 3 })));
}

#[test]
fn a_newer_or_foreign_file_is_refused_and_left_as_it_is() {
    let refusal = |make: &dyn Fn(&std::path::Path)| {
        let (dir, path) = temporary_log_path();
        make(&path);
        let state = || (std::fs::read(&path).unwrap(), std::fs::read_dir(dir.path()).unwrap().count());
        let before = state();
        let error = Log::open(&path).err().unwrap();
        assert!(before == state(), "{error}");
        error
    };
    for left_in_wal in [false, true] {
        let newer = refusal(&|path| {
            drop(Log::open(path).unwrap());
            let db = Connection::open(path).unwrap();
            db.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, left_in_wal).unwrap();
            db.execute_batch("PRAGMA user_version = 2").unwrap();
        });
        assert!(matches!(newer, Error::Open(sqlite::Error::Format { found: 2, .. })), "{newer}");
    }
    let other = refusal(&|path| Connection::open(path).unwrap().execute_batch("CREATE TABLE notes (x)").unwrap());
    assert!(matches!(other, Error::Open(sqlite::Error::Foreign { .. })), "{other}");
    let text = refusal(&|path| std::fs::write(path, "some notes\n").unwrap());
    assert!(matches!(text, Error::Open(sqlite::Error::Foreign { .. })), "{text}");
}
