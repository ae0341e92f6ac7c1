//! The way of events from a hook to a gRPC client, and the plain inserts that it is compared with.

use std::io::{BufRead as _, BufReader, Write as _};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use bytes::{Buf as _, Bytes, BytesMut};
use http_body_util::{BodyExt as _, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

/// Rows in a transaction, and events in a burst. A run may have this many waiting in the ring buffer.
const BATCH: u32 = 2000;
const BATCHES: u32 = 10;
/// Keeps the run under its limit of events a second.
const PAUSE: Duration = Duration::from_millis(200);

/// With the log's own settings for durability, and no index.
pub fn insert(database: &Path, bytes: usize) -> Result<Duration> {
    let (mut db, body) = (rusqlite::Connection::open(database)?, vec![7_u8; bytes]);
    db.pragma_update(None, "journal_mode", "WAL")?;
    db.execute_batch("PRAGMA synchronous = NORMAL; CREATE TABLE events (seq INTEGER PRIMARY KEY, body BLOB)")?;
    let batch = || {
        let transaction = db.transaction()?;
        let mut insert = transaction.prepare("INSERT INTO events (body) VALUES (?)")?;
        (0..BATCH).try_for_each(|_| insert.execute([&body]).map(drop))?;
        drop(insert);
        Ok(transaction.commit()?)
    };
    Ok(crate::mean(BATCHES, batch)? / BATCH)
}

/// The files are named by number. There are more of them than a run remembers, so each is reported every time.
pub fn change(directory: &Path) -> Result<()> {
    let files: Vec<_> = (0..BATCH).map(|number| directory.join(number.to_string())).collect();
    for _ in std::io::stdin().lines() {
        let all = || Ok(files.iter().try_for_each(|file| open(file, OFlag::O_WRONLY, Mode::empty()).map(drop))?);
        crate::report(crate::mean(1, all)? / BATCH);
    }
    Ok(())
}

/// Prints the time for one event, from the first open of a burst to the arrival of its last event, and then its bytes.
pub fn follow(socket: &Path, from_seq: u64, mut changes: Command) -> Result<()> {
    let mut run = changes.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut input, output) = run.stdin.take().zip(run.stdout.take()).context("the run has no pipes")?;
    let mut output = BufReader::new(output).lines();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut tail = Tail::open(socket, from_seq).await?;
        let (mut time, mut events, mut bytes) = (Duration::ZERO, 0, 0);
        // The first burst has the run's start in it.
        for burst in 0..=BATCHES {
            let (start, mut end) = (Instant::now(), Instant::now());
            writeln!(input)?;
            let mut sizes = Vec::new();
            while let Ok(size) =
                tokio::time::timeout(if sizes.is_empty() { Duration::MAX } else { 5 * PAUSE }, tail.next()).await
            {
                sizes.push(size?);
                end = Instant::now();
            }
            output.next().context("the run has ended")??;
            if burst > 0 {
                (time, events, bytes) =
                    (time + (end - start), events + sizes.len(), bytes + sizes.iter().sum::<usize>());
            }
        }
        crate::report(time / u32::try_from(events)?);
        println!("{}", bytes / events);
        anyhow::Ok(())
    })?;
    drop(input);
    run.wait()?;
    Ok(())
}

/// `agsh.v1.Audit/Tail`, whose messages it only counts.
struct Tail {
    body: Incoming,
    unread: BytesMut,
}

impl Tail {
    async fn open(socket: &Path, from_seq: u64) -> Result<Self> {
        let socket = TokioIo::new(tokio::net::UnixStream::connect(socket).await?);
        let (mut client, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), socket).await?;
        tokio::spawn(connection);
        // gRPC's prefix, `from_seq` as a varint that is padded to eight bytes, and `follow`.
        let digits = (0..8).map(|place| (from_seq >> (7 * place)).to_le_bytes()[0] & 0x7f | u8::from(place < 7) << 7);
        let message: Bytes = [0, 0, 0, 0, 11, 1 << 3].into_iter().chain(digits).chain([3 << 3, 1]).collect();
        let request =
            hyper::Request::post("http://localhost/agsh.v1.Audit/Tail").header("content-type", "application/grpc");
        let response = client.send_request(request.body(Full::new(message))?).await?;
        Ok(Self { body: response.into_body(), unread: BytesMut::new() })
    }

    /// The size of the next event.
    async fn next(&mut self) -> Result<usize> {
        const PREFIX: usize = 5;
        loop {
            let len = self.unread.get(1..PREFIX).map(|mut len| len.get_u32() as usize);
            if let Some(len) = len.filter(|len| self.unread.len() >= PREFIX + len) {
                self.unread.advance(PREFIX + len);
                return Ok(len);
            }
            let frame = self.body.frame().await.context("the stream has ended")??;
            self.unread.extend_from_slice(frame.data_ref().context("the stream has ended")?);
        }
    }
}
