//! Tests the `agsh audit` commands against the real server.

use std::io::Write;
use std::process::ExitCode;

use agsh_client::commands::audit::tail;
use agsh_client::commands::verify::{self, verify};
use agsh_client::{Tail, connection};
use tokio::sync::mpsc;

use crate::grpc::tests::{AUDITOR, TestServer, ended};

/// A writer that parses each line as a JSON event, and sends its sequence number to a channel.
struct Seqs(mpsc::UnboundedSender<u64>);

impl Write for Seqs {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        let seq = serde_json::from_slice::<serde_json::Value>(line).unwrap()["seq"].as_u64().unwrap();
        self.0.send(seq).map(|()| line.len()).map_err(|_| std::io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn follow_resumes_after_a_restart_and_ends_quietly_with_its_reader() {
    let mut server = TestServer::open(Ok(AUDITOR));
    server.log.append(vec![ended("a", 1); 2]).await.unwrap();
    let home = server.home.clone();
    let (out, mut seqs) = mpsc::unbounded_channel();
    let options = Tail { from: 2, follow: true, json: true, ..Tail::default() };
    let follower = std::thread::spawn(move || connection::execute(tail(&home, options, &mut Seqs(out))));
    assert_eq!(seqs.recv().await, Some(2));

    server.stop();
    server.log.append(vec![ended("a", 1)]).await.unwrap();
    server.start(Ok(AUDITOR));
    assert_eq!(seqs.recv().await, Some(3));

    drop(seqs);
    server.log.append(vec![ended("a", 1)]).await.unwrap();
    assert_eq!(follower.join().unwrap(), ExitCode::SUCCESS);
}

#[tokio::test]
async fn follow_does_not_retry_a_refusal() {
    let server = TestServer::open(Err("not you".into()));
    let error = tail(&server.home, Tail { follow: true, ..Tail::default() }, &mut Vec::new()).await.unwrap_err();
    assert_eq!(error.to_string(), "not you");
}

#[tokio::test]
async fn verify_fails_once_an_event_is_removed() {
    let server = TestServer::open(Ok(AUDITOR));
    server.log.append(vec![ended("a", 1); 3]).await.unwrap();
    assert_eq!(verify(&server.home, verify::Args::default(), &mut Vec::new()).await.unwrap(), ExitCode::SUCCESS);
    rusqlite::Connection::open(server.home.log()).unwrap().execute_batch("DELETE FROM events WHERE seq = 2").unwrap();
    let mut out = Vec::new();
    assert_eq!(verify(&server.home, verify::Args::default(), &mut out).await.unwrap(), ExitCode::FAILURE);
    assert_eq!(out, b"The log is broken: event 2 is missing: event 3 is in its place.\n");
}
