//! Forwards a server's reply, decompressing it and scrubbing secrets from it in constant memory.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use agsh_api::http::drop_hop_by_hop;
use agsh_api::proto::HttpResponse;
use agsh_api::proto::event::Kind;
use agsh_api::render::{WITHHELD, scrubbing_notice};
use agsh_base::error::Context as _;
use agsh_base::sync::lock;
use agsh_base::text;
use bytes::Bytes;
use futures_util::StreamExt as _;
use http_body_util::{BodyExt, StreamBody};
use hyper::Response;
use hyper::body::{Body as _, Frame, Incoming};
use hyper::header::{HeaderMap, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt as _, BufReader};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::InspectReader;

use crate::connection::{BUFFER_BYTES, ConnectionGuard};
use crate::context::RunContext;
use crate::decode::Decoder;
use crate::grpc::Messages;
use crate::outgoing::Outgoing;
use crate::recheck::{self, Recheck};
use crate::request::{ABANDONED, Body, BodySender, Fault, HALF_CLOSE_TIMEOUT, Via, unless_idle};
use crate::scrub::{Found, Scrubber, Stream};
use crate::websocket::{self, Piece};

/// The response header that says how many secrets were masked. It is set if any were found before the headers are sent.
const SCRUBBED: &str = "agsh-scrubbed";
/// A body with a declared length up to this is read before the headers are forwarded, so that [`SCRUBBED`] can cover
/// it.
const MAX_READ_AHEAD: u64 = 64 << 10;

/// A response extension that counts the secrets masked in the reply so far.
#[derive(Clone, Default)]
pub(super) struct Scrubbed(Arc<Mutex<Found>>);

impl Scrubbed {
    pub(crate) fn count(&self) -> u64 {
        lock(&self.0).count
    }

    pub(crate) fn is_ambiguous(&self) -> bool {
        lock(&self.0).is_ambiguous
    }
}

/// Tracks a request from when it is sent until its reply ends. It logs exactly one `http_response` event, on drop if
/// not before.
pub(super) struct RequestTracker {
    pub event: HttpResponse,
    pub sent: Arc<AtomicU64>,
    run: Arc<RunContext>,
    scrubber: Option<Arc<Scrubber>>,
    scrubbed: Scrubbed,
    via: Via,
    started: Instant,
    /// The request's concurrency slot. `None` once the event has been submitted.
    permit: Option<OwnedSemaphorePermit>,
}

impl Drop for RequestTracker {
    fn drop(&mut self) {
        if self.permit.is_some() {
            // `finish` starts the write itself, so its future need not be awaited.
            drop(self.finish(ABANDONED));
        }
    }
}

impl RequestTracker {
    pub(crate) fn new(
        run: Arc<RunContext>,
        request_id: String,
        request: &Outgoing,
        scrubber: Option<Arc<Scrubber>>,
        permit: OwnedSemaphorePermit,
    ) -> Self {
        let event = HttpResponse {
            request_id,
            method: request.method.to_string(),
            url: request.target.to_string(),
            ..HttpResponse::default()
        };
        Self {
            event,
            sent: Arc::default(),
            run,
            scrubber,
            scrubbed: Scrubbed::default(),
            via: request.via,
            started: Instant::now(),
            permit: Some(permit),
        }
    }

    fn finish(&mut self, error: &str) -> impl Future<Output = ()> + use<> {
        let event = HttpResponse {
            error: error.into(),
            bytes_sent: self.sent.load(Ordering::Relaxed),
            scrubbed: self.scrubbed.count(),
            duration_nanos: self.started.elapsed().as_nanos().try_into().unwrap_or(u64::MAX),
            ..std::mem::take(&mut self.event)
        };
        if event.scrubbed > 0 && self.via != Via::Verb {
            self.run.backend.report_scrubbing(scrubbing_notice(&event));
        }
        let logged = self.run.log(Kind::HttpResponse(event));
        self.permit = None;
        async { logged.await.unwrap_or_else(|error| tracing::error!("{error}")) }
    }

    /// Logs the failure and returns it. The message is scrubbed first, because it can quote what the server sent.
    pub(crate) async fn fail(&mut self, mut fault: Fault) -> Fault {
        if let (Some(scrubber), Fault::Failed(message)) = (&self.scrubber, &mut fault)
            && message != WITHHELD
        {
            *message = text::from_bytes(&scrubber.scrub(message.as_bytes()).0);
        }
        self.finish(fault.message()).await;
        fault
    }

    pub(crate) async fn relay(
        mut self,
        response: Response<Incoming>,
        should_decode: bool,
        connection: ConnectionGuard,
    ) -> Result<Response<Body>, Fault> {
        let (parts, body) = response.into_parts();
        self.event.status = parts.status.as_u16().into();
        let mut headers = parts.headers;
        let decoder = match Decoder::choose(&mut headers, should_decode && !body.is_end_stream()) {
            Ok(decoder) => decoder,
            Err(fault) => return Err(self.fail(fault).await),
        };
        let messages = Messages::of_reply(&headers);
        // Build a new response, which drops the extension that holds the server's unscrubbed reason phrase.
        let mut response = Response::new(Body::default());
        *response.status_mut() = parts.status;
        *response.headers_mut() = match self.scrub_headers(headers) {
            Ok(headers) => headers,
            Err(fault) => return Err(self.fail(fault).await),
        };
        response.extensions_mut().insert(self.scrubbed.clone());
        let scrubbed = self.scrubbed.clone();
        let is_for_a_program = self.via == Via::Proxy && self.scrubber.is_some();
        let label = |mut response: Response<Body>| {
            if is_for_a_program && scrubbed.count() > 0 {
                response.headers_mut().insert(SCRUBBED, scrubbed.count().into());
            }
            response
        };
        if body.is_end_stream() {
            self.finish("").await;
            return Ok(label(response));
        }
        let is_short = body.size_hint().exact().is_some_and(|bytes| bytes <= MAX_READ_AHEAD);
        let (sink, mut frames) = mpsc::channel(1);
        Arc::clone(&self.run).spawn(async move {
            let forwarded = tokio::select! {
                forwarded = self.forward_body(body, decoder, messages, &sink) => forwarded,
                () = sink.closed() => return,
            };
            // Log before sending the last bytes. Once the client has them it may exit, and its run may end.
            match forwarded {
                Ok(last) => {
                    self.finish("").await;
                    for frame in last {
                        let _ = sink.send(Ok(frame)).await;
                    }
                }
                Err(fault) => {
                    let _ = sink.send(Err(self.fail(fault).await.message().into())).await;
                }
            }
            drop(connection);
        });
        let mut ahead = Vec::new();
        let mut bytes = 0;
        // A short body can decompress to a long one, so the decoded bytes are limited too.
        while is_for_a_program
            && is_short
            && bytes <= MAX_READ_AHEAD
            && let Some(frame) = frames.recv().await
        {
            let frame = frame.map_err(|error| Fault::Failed(error.to_string()))?;
            bytes += frame.data_ref().map_or(0, Bytes::len) as u64;
            ahead.push(Ok(frame));
        }
        let frames = futures_util::stream::iter(ahead).chain(ReceiverStream::new(frames));
        *response.body_mut() = BodyExt::boxed(StreamBody::new(frames));
        Ok(label(response))
    }

    /// Records masked secrets. An ambiguous match fails the reply, except for a verb, whose result reports the masking.
    /// A program may never notice that its data was changed by mistake.
    fn count(&self, found: Found) -> Result<(), Fault> {
        *lock(&self.scrubbed.0) += found;
        if found.is_ambiguous && self.via != Via::Verb { Err(Fault::Failed(WITHHELD.into())) } else { Ok(()) }
    }

    fn scrub_headers(&self, mut headers: HeaderMap) -> Result<HeaderMap, Fault> {
        drop_hop_by_hop(&mut headers);
        headers.remove(SCRUBBED);
        let Some(scrubber) = &self.scrubber else { return Ok(headers) };
        let mut clean = HeaderMap::new();
        for (name, value) in &headers {
            let (_, in_name) = scrubber.scrub(name.as_ref());
            let (value, in_value) = scrubber.scrub(value.as_bytes());
            self.count(in_name)?;
            self.count(in_value)?;
            if in_name.count == 0
                && let Ok(value) = HeaderValue::from_bytes(&value)
            {
                clean.append(name, value);
            }
        }
        Ok(clean)
    }

    /// Decodes, scrubs and sends the body. The last bytes and any trailers are returned instead of being sent.
    async fn forward_body(
        &mut self,
        mut body: Incoming,
        mut decoder: Decoder,
        mut messages: Option<Messages>,
        sink: &BodySender,
    ) -> Result<Vec<Frame<Bytes>>, Fault> {
        let idle = Duration::from_secs(self.run.settings()?.idle_seconds);
        let timed_out = |_| Fault::TimedOut(format!("the server said nothing more for {} s", idle.as_secs()));
        let mut stream = self.scrubber.clone().map(Stream::new);
        let mut last = Bytes::new();
        let mut trailers = None;
        while let Some(frame) = tokio::time::timeout(idle, body.frame()).await.map_err(timed_out)? {
            let mut input = match frame.context("cannot read the reply")?.into_data() {
                Ok(input) => input,
                Err(frame) => {
                    trailers = Some(Frame::trailers(self.scrub_headers(frame.into_trailers().unwrap_or_default())?));
                    continue;
                }
            };
            self.event.bytes_received += input.len() as u64;
            while !input.is_empty() {
                let output = decoder.step(&mut input).context("cannot decompress the reply")?;
                // Nothing is held back after a whole gRPC message, since the server may wait for the answer to it.
                let ends_message = match &mut messages {
                    Some(messages) if stream.is_some() && !output.is_empty() => messages.advance(&output)?,
                    _ => false,
                };
                last = self.scrub(stream.as_mut(), output, ends_message)?;
                if !last.is_empty() && (!input.is_empty() || !body.is_end_stream()) {
                    let _ = sink.send(Ok(Frame::data(std::mem::take(&mut last)))).await;
                }
            }
        }
        let rest = self.scrub(stream.as_mut(), decoder.finish().context("cannot decompress the reply")?, true)?;
        Ok([Frame::data([last, rest].concat().into())].into_iter().chain(trailers).collect())
    }

    /// Passes on the server's agreement to a WebSocket, and relays the WebSocket in the background.
    pub(crate) async fn relay_websocket(
        mut self,
        mut agreement: Response<Incoming>,
        client: OnUpgrade,
        connection: ConnectionGuard,
        recheck: Option<Arc<Recheck>>,
    ) -> Result<Response<Body>, Fault> {
        let server = hyper::upgrade::on(&mut agreement);
        self.event.status = agreement.status().as_u16().into();
        let mut response = Response::new(Body::default());
        *response.status_mut() = agreement.status();
        *response.headers_mut() = match self.scrub_headers(agreement.into_parts().0.headers) {
            Ok(headers) => headers,
            Err(fault) => return Err(self.fail(fault).await),
        };
        websocket::set_upgrade_headers(response.headers_mut());
        Arc::clone(&self.run).spawn(async move {
            let received = AtomicU64::new(0);
            let relayed = self.forward_messages(client, server, &received, recheck.as_deref()).await;
            self.event.bytes_received = received.into_inner();
            match relayed {
                Ok(()) => self.finish("").await,
                Err(fault) => drop(self.fail(fault).await),
            }
            drop(connection);
        });
        Ok(response)
    }

    async fn forward_messages(
        &self,
        client: OnUpgrade,
        server: OnUpgrade,
        received: &AtomicU64,
        recheck: Option<&Recheck>,
    ) -> Result<(), Fault> {
        let (client, server) = tokio::try_join!(client, server).context("cannot start the WebSocket")?;
        let (from_client, mut to_client) = tokio::io::split(TokioIo::new(client));
        let (from_server, mut to_server) = tokio::io::split(TokioIo::new(server));
        let add = |total: &AtomicU64, bytes: &[u8]| {
            total.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        };
        let mut from_client = InspectReader::new(from_client, |bytes| add(&self.sent, bytes));
        let from_server = InspectReader::new(from_server, |bytes| add(received, bytes));
        let mut stream = self.scrubber.clone().map(Stream::new);
        let scrub = |bytes, piece| match piece {
            Piece::Part => self.scrub(stream.as_mut(), bytes, false),
            Piece::End => self.scrub(stream.as_mut(), bytes, true),
            Piece::Control => self.scrub(self.scrubber.clone().map(Stream::new).as_mut(), bytes, true),
        };
        let down = async {
            websocket::copy_messages(BufReader::with_capacity(BUFFER_BYTES, from_server), &mut to_client, scrub)
                .await?;
            let _ = to_client.shutdown().await;
            Ok(())
        };
        let up = async {
            // Clients often close their socket without ending TLS, which is no failure of the request.
            if recheck::copy(recheck, &mut from_client, &mut to_server)
                .await
                .is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
            {
                return;
            }
            let _ = to_server.shutdown().await;
            tokio::time::sleep(HALF_CLOSE_TIMEOUT).await;
        };
        let relayed = async {
            tokio::select! {
                down = down => down,
                () = up => Ok(()),
            }
        };
        let progress = || self.sent.load(Ordering::Relaxed) + received.load(Ordering::Relaxed);
        unless_idle(self.run.settings()?.idle_seconds, progress, relayed).await
    }

    fn scrub(&self, stream: Option<&mut Stream>, bytes: Bytes, is_last: bool) -> Result<Bytes, Fault> {
        let Some(stream) = stream else { return Ok(bytes) };
        let (clean, found) = stream.push(&bytes, is_last);
        self.count(found)?;
        Ok(clean.into())
    }
}
