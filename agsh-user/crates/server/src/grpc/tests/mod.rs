//! Tests of the gRPC server, and the fixture that the tests in `commands` share.

mod commands;

use agsh_api::proto::audit_client::AuditClient;
use agsh_api::proto::event::Kind;
use agsh_api::proto::runs_client::RunsClient;
use agsh_api::proto::{CallStarted, Event, ListRunsRequest, RunEnded, TailRequest, VerifyRequest};
use agsh_audit::Log;
use agsh_base::home::Home;
use agsh_broker::{ControlApi, ControlError, Principal, STREAMS_PER_USER};
use agsh_ipc::settings::Protocol;
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncReadExt as _, AsyncWrite, AsyncWriteExt as _};
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio::runtime::Runtime;
use tokio_stream::StreamExt as _;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status, Streaming};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::connection::{self, CONNECTIONS_PER_USER};
use crate::grpc;
use crate::tcp::Listener;

pub(crate) const AUDITOR: Principal =
    Principal { uid: 7, name: String::new(), reads_all: true, approves: false, token: None };
const USER: Principal = Principal { uid: 1, name: String::new(), reads_all: false, approves: false, token: None };

/// The gRPC server on a real socket and database, which gives every caller the same identity. It has its own runtime,
/// so that stopping it closes its connections.
pub(crate) struct TestServer {
    pub home: Home,
    pub log: Log,
    control: ControlApi,
    runtime: Option<Runtime>,
    _dir: TempDir,
}

impl TestServer {
    pub(crate) fn open(caller: Result<Principal, String>) -> Self {
        let dir = TempDir::new().unwrap();
        let home = Home::at(dir.path());
        std::fs::create_dir(&home.state).unwrap();
        std::fs::create_dir(&home.runtime).unwrap();
        let (control, log) = ControlApi::standalone(&home).unwrap();
        let mut server = Self { log, control, home, runtime: None, _dir: dir };
        server.start(caller);
        server
    }

    pub(crate) fn start(&mut self, caller: Result<Principal, String>) {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let _inside = runtime.enter();
        let listener = UnixListener::bind(self.home.grpc_socket()).unwrap();
        let connections = connection::local(listener, self.control.open_connections(), move |_| {
            caller.clone().map_err(ControlError::Denied)
        });
        runtime.spawn(grpc::serve(connections, self.control.clone()));
        self.runtime = Some(runtime);
    }

    pub(crate) fn stop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            std::fs::remove_file(self.home.grpc_socket()).unwrap();
            // tokio panics if a runtime is dropped inside another.
            std::thread::spawn(|| drop(runtime)).join().unwrap();
        }
    }

    async fn channel(&self) -> Channel {
        Endpoint::from_shared(format!("unix:{}", self.home.grpc_socket().display())).unwrap().connect().await.unwrap()
    }

    async fn tail(&self, request: TailRequest) -> Result<Streaming<Event>, Status> {
        Ok(AuditClient::new(self.channel().await).tail(request).await?.into_inner())
    }

    async fn seqs(&self, request: TailRequest) -> Vec<u64> {
        self.tail(request).await.unwrap().map(|event| event.unwrap().seq).collect().await
    }
}

impl Drop for TestServer {
    fn drop(&mut self) {
        self.stop();
    }
}

pub(crate) fn ended(run_id: &str, uid: u32) -> Event {
    Event { run_id: run_id.into(), uid, kind: Some(Kind::RunEnded(RunEnded::default())), ..Event::default() }
}

fn called(run_id: &str, uid: u32, bytes: usize) -> Event {
    let call = CallStarted { arguments: "x".repeat(bytes), ..CallStarted::default() };
    Event { kind: Some(Kind::CallStarted(call)), ..ended(run_id, uid) }
}

fn all() -> TailRequest {
    TailRequest::default()
}

fn following() -> TailRequest {
    TailRequest { follow: true, ..all() }
}

#[tokio::test]
async fn a_user_reads_only_their_own_events_and_an_auditor_all() {
    for (principal, everything, run_b) in [(USER, vec![1, 3], vec![]), (AUDITOR, vec![1, 2, 3, 4], vec![2])] {
        let server = TestServer::open(Ok(principal));
        assert_eq!(server.seqs(all()).await, [0; 0]);
        server.log.append(vec![called("a", 1, 0), ended("b", 2), ended("a", 1), ended("", 0)]).await.unwrap();
        assert_eq!(server.seqs(all()).await, everything);
        assert_eq!(server.seqs(TailRequest { run_id: "b".into(), ..all() }).await, run_b);
        assert_eq!(server.seqs(TailRequest { run_id: "a".into(), from_seq: 2, ..all() }).await, [3]);
        let report =
            AuditClient::new(server.channel().await).verify(VerifyRequest::default()).await.unwrap().into_inner();
        assert_eq!((report.intact, report.events), (true, 4));
    }
}

#[tokio::test]
async fn kinds_filter_and_an_unknown_one_is_named() {
    let server = TestServer::open(Ok(USER));
    server.log.append(vec![called("a", 1, 0), ended("a", 1)]).await.unwrap();
    assert_eq!(server.seqs(TailRequest { kinds: vec!["run_ended".into(); 2], ..all() }).await, [2]);
    let refusal = server.tail(TailRequest { kinds: vec!["run_endd".into()], ..all() }).await.unwrap_err();
    assert_eq!(refusal.code(), Code::InvalidArgument);
    assert!(refusal.message().starts_with("`run_endd` is not a kind"), "{refusal}");
}

#[tokio::test]
async fn following_misses_and_repeats_nothing_while_events_arrive() {
    let server = TestServer::open(Ok(USER));
    server.log.append(vec![ended("a", 1); 1000]).await.unwrap();
    let log = server.log.clone();
    let writer = tokio::spawn(async move {
        for _ in 0..500 {
            log.append(vec![ended("b", 2), ended("a", 1)]).await.unwrap();
        }
    });
    let expected: Vec<u64> = (1..=1000).chain((1002..=2000).step_by(2)).collect();
    let stream = server.tail(following()).await.unwrap();
    assert_eq!(stream.take(expected.len()).map(|event| event.unwrap().seq).collect::<Vec<_>>().await, expected);
    writer.await.unwrap();
}

#[tokio::test]
async fn a_stalled_client_holds_no_transaction_and_later_gets_everything() {
    let server = TestServer::open(Ok(USER));
    server.log.append(vec![called("a", 1, 50_000); 200]).await.unwrap();
    let mut stream = server.tail(following()).await.unwrap();
    assert_eq!(stream.message().await.unwrap().unwrap().seq, 1);
    server.log.append(vec![ended("a", 1)]).await.unwrap();
    // A TRUNCATE checkpoint waits for all readers, and reports busy if one keeps its transaction open.
    let db = rusqlite::Connection::open(server.home.log()).unwrap();
    assert!(!db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get::<_, bool>(0)).unwrap());
    let rest: Vec<u64> = stream.take(200).map(|event| event.unwrap().seq).collect().await;
    assert_eq!(rest, (2..=201).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_damaged_event_ends_the_stream_with_data_loss() {
    let server = TestServer::open(Ok(USER));
    server.log.append(vec![ended("a", 1); 3]).await.unwrap();
    let db = rusqlite::Connection::open(server.home.log()).unwrap();
    db.execute_batch("UPDATE events SET body = x'ff' WHERE seq = 2").unwrap();
    let mut stream = server.tail(all()).await.unwrap();
    assert_eq!(stream.message().await.unwrap().unwrap().seq, 1);
    assert_eq!(stream.message().await.unwrap_err().code(), Code::DataLoss);
}

#[tokio::test]
async fn every_service_refuses_a_caller_who_is_not_a_principal() {
    for caller in [Ok(USER), Err("a run may not use this door".to_owned())] {
        let server = TestServer::open(caller.clone());
        let channel = server.channel().await;
        let mut audit = AuditClient::new(channel.clone());
        let mut runs = RunsClient::new(channel.clone());
        let health = HealthClient::new(channel).check(HealthCheckRequest { service: "agsh.v1.Audit".into() }).await;
        for result in [
            audit.tail(all()).await.map(drop),
            audit.verify(VerifyRequest::default()).await.map(drop),
            runs.list(ListRunsRequest::default()).await.map(drop),
            health.map(|health| assert_eq!(health.get_ref().status(), ServingStatus::Serving)),
        ] {
            let refusal = result.err().map(|status| (status.code(), status.message().to_owned()));
            assert_eq!(refusal, caller.clone().err().map(|why| (Code::PermissionDenied, why)));
        }
    }
}

#[tokio::test]
async fn streams_past_the_limit_are_refused() {
    let server = TestServer::open(Ok(USER));
    let mut streams = Vec::new();
    for _ in 0..STREAMS_PER_USER {
        streams.push(server.tail(following()).await.unwrap());
    }
    assert_eq!(server.tail(following()).await.unwrap_err().code(), Code::ResourceExhausted);
}

#[tokio::test]
async fn connections_past_the_limit_are_closed() {
    let server = TestServer::open(Ok(USER));
    let mut connections = Vec::new();
    for count in 0..=CONNECTIONS_PER_USER {
        let mut connection = UnixStream::connect(server.home.grpc_socket()).await.unwrap();
        // The server sends a SETTINGS frame on each connection that it accepts.
        assert_eq!(connection.read_u8().await.is_ok(), count < CONNECTIONS_PER_USER);
        connections.push(connection);
    }
}

const HEADERS: u8 = 1;
const RESET: u8 = 3;

/// Sends a request whose `:authority` is percent-encoded, and returns the type of the HTTP/2 frame that answers it.
async fn send_percent_encoded_authority(mut connection: impl AsyncRead + AsyncWrite + Unpin) -> u8 {
    let block = b"\x83\x86\x04\x12/agsh.v1.Runs/List\x40\x0a:authority\x0frun%2Fgrpc.sock";
    let header = [0, 0, u8::try_from(block.len()).unwrap(), HEADERS, 5, 0, 0, 0, 1];
    let opening = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    connection.write_all(&[&opening[..], &header, block].concat()).await.unwrap();
    let mut frame = [0; 9];
    while ![HEADERS, RESET].contains(&frame[3]) {
        connection.read_exact(&mut frame).await.unwrap();
        connection.read_exact(&mut vec![0; u16::from_be_bytes([frame[1], frame[2]]).into()]).await.unwrap();
    }
    frame[3]
}

#[tokio::test]
async fn a_percent_encoded_authority_is_served() {
    let server = TestServer::open(Ok(USER));
    let connection = UnixStream::connect(server.home.grpc_socket()).await.unwrap();
    assert_eq!(send_percent_encoded_authority(connection).await, HEADERS);
}

#[tokio::test]
async fn the_authority_is_not_rewritten_over_tcp() {
    let server = TestServer::open(Ok(USER));
    let socket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap();
    let listener = Listener::new(Protocol::Grpc, socket.into(), None).unwrap();
    tokio::spawn(grpc::serve(listener.connections(server.control.clone()), server.control.clone()));
    let connection = TcpStream::connect(address).await.unwrap();
    assert_eq!(send_percent_encoded_authority(connection).await, RESET);
}
