//! Serves the agent door's socket. `agsh mcp` speaks MCP to its client and this protocol to the broker, so that a
//! client's session survives a restart of the services.

use std::os::fd::AsFd as _;
use std::sync::Arc;
use std::time::Duration;

use agsh_api::agent_socket::{
    Greeting, HEARTBEAT_INTERVAL, MAX_REQUEST_VALUES, Outcome, QUEUED, Reply, Request, SMALL_REQUEST_BYTES,
};
use agsh_api::async_socket::Socket;
use agsh_api::result_limit::ResultLimit;
use agsh_api::{async_wire, proto};
use agsh_sys::peer::Peer;
use agsh_verbs::{Answer, Failure, Progress, results};
use serde_json::Value;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{SemaphorePermit, watch};
use tokio::time::Instant;

use crate::broker::Broker;
use crate::call::Caller;
use crate::run::Run;

/// The shortest time between two progress messages. The longest is [`HEARTBEAT_INTERVAL`], because some clients give up
/// on a silent call, and because `agsh mcp` must be able to tell that the broker is alive.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// How much of a client's name is logged.
const MAX_CLIENT_CHARS: usize = 128;

pub(crate) async fn serve(listener: UnixListener, broker: Arc<Broker>) {
    loop {
        match listener.accept().await {
            Ok((connection, _)) => {
                tokio::spawn(serve_connection(connection, Arc::clone(&broker)));
            }
            // The broker is most likely out of fds.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

/// Finds the run of the connected process, which must be one of the run's own or the `agsh mcp` that started it.
fn identify(connection: &Socket, broker: &Broker) -> Result<(Arc<Run>, proto::Process), String> {
    let peer = Peer::of(connection.as_fd()).map_err(|error| error.to_string())?;
    // A process that is in one run and has started another is there to serve the child's verbs, so the child wins.
    let run =
        broker.runs.find(|record| record.uid == peer.uid && record.caller == peer.process && record.server.is_none());
    let run = run.or_else(|| broker.runs.find(|record| record.uid == peer.uid && record.contains_process(&peer)));
    // An engine's calls count as those of the parent run that it drives.
    let run =
        run.and_then(|run| if run.record().is_engine() { broker.runs.parent_of(run.record()) } else { Some(run) });
    let run =
        run.ok_or("this door is for runs, and the caller is not in one; start one with `agsh mcp --role NAME`")?;
    Ok((run, proto::Process { pid: peer.process.pid.cast_unsigned(), name: peer.name }))
}

async fn serve_connection(connection: UnixStream, broker: Arc<Broker>) -> std::io::Result<()> {
    let connection = Socket::new(connection)?;
    let accepted =
        identify(&connection, &broker).and_then(|(run, process)| Ok((run.try_accept_connection()?, run, process)));
    let greeting: Greeting = match &accepted {
        Ok(_) => Ok(()),
        Err(why) => Err(why.clone()),
    };
    connection.send(&greeting).await?;
    let Ok((_permit, run, process)) = accepted else { return Ok(()) };
    let mut caller = Caller::new(Arc::clone(&run), Arc::clone(&broker.switches), process);
    let mut ended = run.ended.subscribe();
    loop {
        let (request, _permits) = tokio::select! {
            biased;
            _ = ended.wait_for(|&ended| ended) => return Ok(()),
            next = next_request(&connection, &run) => next?,
        };
        match request {
            Request::List => {
                run.context.warm_up_servers().await;
                let verbs = run.context.verbs();
                let specs: Vec<_> = verbs.iter().map(|verb| &verb.spec).collect();
                connection.send(&specs).await?;
            }
            Request::Watch { known } => {
                let mut evaluators = run.context.evaluators();
                let mut tools = run.context.services.servers.changes();
                while known.as_ref() == Some(&run.context.verb_names()) {
                    tokio::select! {
                        _ = evaluators.changed() => {}
                        _ = tools.changed() => {}
                        () = connection.hung_up() => return Ok(()),
                    }
                }
                connection.send(&run.context.verb_names()).await?;
            }
            Request::Denials => connection.send(&run.context.take_new_denials().await).await?,
            Request::Vouch { token } => {
                let verdict = broker.identities.authenticate_agent(run.record(), &token).await;
                connection.send(&verdict.map_err(|why| why.to_string())).await?;
            }
            Request::Call { verb, arguments, progress, result_limit, client } => {
                caller.client = client.chars().take(MAX_CLIENT_CHARS).collect();
                caller.result_limit = result_limit;
                let (progress_sender, updates) = watch::channel(String::new());
                let hung_up = connection.hung_up();
                let call = async {
                    let progress_sender = progress_sender;
                    caller.call(&verb, &arguments, Progress(progress.then(|| progress_sender.clone())), hung_up).await
                };
                // `forward_progress` returns only once the call has dropped its sender, so no message is left half
                // written.
                let (result, ()) = tokio::join!(call, forward_progress(updates, &connection));
                connection.send(&Reply::Done(outcome(&run, result, result_limit))).await?;
            }
        }
    }
}

/// Receives the next request. A call comes with a permit for one of the run's call slots and, if the request is large,
/// with a permit for the memory that it takes.
async fn next_request<'a>(
    mut connection: &Socket,
    run: &'a Run,
) -> std::io::Result<(Request, [Option<SemaphorePermit<'a>>; 2])> {
    let len = async_wire::receive_len(&mut connection).await?;
    let mut slot = None;
    let mut memory_permit = None;
    if len as usize > SMALL_REQUEST_BYTES {
        let both = async { (run.call_slots.acquire().await.ok(), run.reserve_request_bytes(len).await) };
        (slot, memory_permit) = wait_with_heartbeats(both, connection).await?;
    }
    let request = async_wire::receive_body(&mut connection, len, MAX_REQUEST_VALUES).await?;
    if matches!(request, Request::Call { .. }) {
        let permit = async { if slot.is_some() { slot } else { run.call_slots.acquire().await.ok() } };
        slot = tokio::select! {
            // The hang-up is checked first, so that a call whose client has already given up is never made.
            biased;
            () = connection.hung_up() => return Err(std::io::ErrorKind::ConnectionAborted.into()),
            slot = wait_with_heartbeats(permit, connection) => slot?,
        };
    }
    Ok((request, [slot, memory_permit]))
}

/// Waits for `permit`, and tells the client at each [`HEARTBEAT_INTERVAL`] that its call is queued.
async fn wait_with_heartbeats<T>(permit: impl Future<Output = T>, client: &Socket) -> std::io::Result<T> {
    let mut permit = std::pin::pin!(permit);
    loop {
        if let Ok(granted) = tokio::time::timeout(HEARTBEAT_INTERVAL, &mut permit).await {
            return Ok(granted);
        }
        client.send(&Reply::Progress(QUEUED.into())).await?;
    }
}

/// Sends a call's progress messages to the client, rate-limited and with heartbeats, until the sender is dropped.
async fn forward_progress(mut updates: watch::Receiver<String>, client: &Socket) {
    let started = Instant::now();
    let mut next = started;
    loop {
        let message = match tokio::time::timeout(HEARTBEAT_INTERVAL, updates.changed()).await {
            Ok(Ok(())) if Instant::now() < next => continue,
            Ok(Ok(())) => updates.borrow_and_update().clone(),
            Ok(Err(_)) => return,
            Err(_) => format!("{} s so far. {}", started.elapsed().as_secs(), *updates.borrow()).trim_end().into(),
        };
        next = Instant::now() + PROGRESS_INTERVAL;
        if client.send(&Reply::Progress(message)).await.is_err() {
            return;
        }
    }
}

fn failed(failure: &Failure) -> Outcome {
    let structured = Value::Object(failure.to_object());
    Outcome { is_error: true, text: structured["message"].as_str().map(Into::into), structured, media: None }
}

fn outcome(run: &Run, result: Result<(u64, Answer), Failure>, limit: ResultLimit) -> Outcome {
    match result {
        Ok((id, mut answer)) => {
            let media = answer.media.take();
            let is_text = answer.is_text;
            let fields = results::enrich(&run.context, id, answer, limit);
            // A text that was cut comes with further fields.
            match fields.values().next().and_then(Value::as_str).filter(|_| is_text && fields.len() == 1) {
                Some(text) => Outcome { is_error: false, text: Some(text.into()), structured: Value::Null, media },
                None => Outcome { is_error: false, text: None, structured: fields.into(), media },
            }
        }
        Err(failure) => failed(&failure),
    }
}
