//! Charges a model request's tokens to the run's budget, forwards the answer, and logs one `model_call` event however
//! the request ends.

use std::sync::Arc;
use std::time::{Duration, Instant};

use agsh_api::constants::BUDGET_SPENT;
use agsh_api::proto::event::Kind;
use agsh_api::proto::{Denial, ModelCall};
use agsh_api::rules::BUILT_IN;
use agsh_api::sse;
use agsh_policy::Server;
use bytes::Bytes;
use http_body_util::{BodyExt as _, StreamBody};
use hyper::body::Frame;
use hyper::header::{CONTENT_TYPE, RETRY_AFTER};
use hyper::{Response, StatusCode};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio_stream::wrappers::ReceiverStream;

use crate::budget::Budget;
use crate::context::RunContext;
use crate::model::problem::{Problem, json_reply};
use crate::model::request::ModelRequest;
use crate::model::route::Protocol;
use crate::model::usage::{Chunk, Usage};
use crate::request::{ABANDONED, Body, BodySender, Fault};

/// The size limit of an answer that is not streamed.
const MAX_ANSWER_BYTES: usize = 16 << 20;
/// The most bytes of a stream that are held back between the end of the answer and the end of the stream.
const MAX_HELD_BYTES: usize = 1 << 20;
/// How long to wait for a server to end its reply after the stream's last event.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
/// The assumed size of a token, for estimates when the server reports no usage.
const BYTES_PER_TOKEN: usize = 4;
/// How far a prompt's estimated tokens may exceed the remaining budget. The estimate can be far too high.
const MAX_OVERDRAFT: u64 = 32_000;

/// An answer that the client has not fully received. It holds the request's slot for as long as it occupies memory.
struct Undelivered {
    answer: Bytes,
    _slot: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Undelivered {
    fn as_ref(&self) -> &[u8] {
        &self.answer
    }
}

pub(crate) struct Meter {
    run: Arc<RunContext>,
    budget: Arc<Budget>,
    event: ModelCall,
    protocol: Protocol,
    /// Whether the request only counts tokens, and costs none.
    is_free: bool,
    reported: Usage,
    prompt_estimate: u64,
    /// The budget that remained before this request, if it is limited.
    left: Option<u64>,
    /// The tokens charged for this request so far.
    charged: u64,
    started: Instant,
    /// The request's share of the run's egress limits. `None` once the event has been submitted.
    permit: Option<OwnedSemaphorePermit>,
    /// The request's share of the gateway's concurrency limit.
    slot: Option<OwnedSemaphorePermit>,
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.permit.is_some() {
            // `finish` starts the write itself, so its future need not be awaited.
            drop(self.finish(ABANDONED));
        }
    }
}

fn estimate(bytes: usize) -> u64 {
    bytes.div_ceil(BYTES_PER_TOKEN) as u64
}

impl Meter {
    pub(crate) fn new(
        run: &Arc<RunContext>,
        server: &Server,
        protocol: Protocol,
        slot: Option<OwnedSemaphorePermit>,
    ) -> Result<Self, Fault> {
        Ok(Self {
            budget: run.backend.tokens().ok_or_else(Fault::run_ended)?,
            permit: Some(run.acquire_permit()?),
            slot,
            run: Arc::clone(run),
            event: ModelCall { model: server.name.clone(), url: server.url().into(), ..ModelCall::default() },
            protocol,
            is_free: false,
            reported: Usage::default(),
            prompt_estimate: 0,
            left: None,
            charged: 0,
            started: Instant::now(),
        })
    }

    /// Charges the first token of a request. The request is accepted if any budget is left and its prompt is within
    /// [`MAX_OVERDRAFT`].
    pub(crate) fn charge_request(&mut self, model_request: &ModelRequest) -> Result<(), Problem> {
        self.left = self.budget.left();
        self.is_free = model_request.route.is_free();
        self.prompt_estimate = if self.is_free { 0 } else { estimate(model_request.bytes) };
        if self.left.is_some() && model_request.asks_for_several_answers() {
            return Err(Problem::invalid(
                "a run that has budget.tokens gets one answer at a time; leave out `n`, `best_of` and `candidateCount`",
            ));
        }
        if self.left.is_some_and(|left| self.prompt_estimate.saturating_sub(left) > MAX_OVERDRAFT) {
            return Err(self.budget_exhausted(self.budget.tightest().unwrap_or(0)));
        }
        self.budget.charge(1).map_err(|limit| self.budget_exhausted(limit))?;
        self.charged = 1;
        Ok(())
    }

    fn budget_exhausted(&mut self, limit: u64) -> Problem {
        let rule = format!("budget.tokens = {limit}");
        let target = self.event.model.clone();
        let message = format!(
            "agsh denied the model {target}: the run has used up its tokens ({rule}). Start a new run, with a larger budget."
        );
        self.event.denial = Some(Denial {
            operation: "model".into(),
            action: "quota".into(),
            target,
            rule,
            message: message.clone(),
            ..Denial::default()
        });
        // The status is 402, because clients would retry a 429.
        Problem { status: StatusCode::PAYMENT_REQUIRED, code: BUDGET_SPENT, message }
    }

    pub(crate) fn max_output_tokens(&self) -> Option<u64> {
        self.left
    }

    pub(crate) fn fall_back(&mut self, server: &Server) {
        self.event.model.clone_from(&server.name);
        self.event.url = server.url().into();
        self.event.fallback = true;
    }

    /// Counts an attempt and charges its prompt in advance, so that a client that disconnects still pays for it.
    pub(crate) fn begin_attempt(&mut self) {
        self.event.attempts += 1;
        self.count(self.event.input_tokens.saturating_add(self.prompt_estimate), 0, true);
    }

    pub(crate) fn refund_attempt(&mut self) {
        let rest = self.event.input_tokens.saturating_sub(self.prompt_estimate);
        self.count(rest, 0, rest > 0);
    }

    /// Sets this request's token counts, and adjusts the budget immediately so that the run's other requests see the
    /// change.
    fn count(&mut self, input: u64, output: u64, estimated: bool) {
        self.event.input_tokens = input;
        self.event.output_tokens = output;
        self.event.estimated = estimated;
        let total = input.saturating_add(output);
        self.budget.restore(total.saturating_sub(self.charged));
        self.budget.refund(self.charged.saturating_sub(total));
        self.charged = total;
    }

    /// Replaces the estimate with the server's counts. Some servers send zeros, or only the input, before they have
    /// counted.
    fn record_usage(&mut self, usage: Usage) {
        self.reported.update(usage);
        match (self.reported.input(), self.reported.output()) {
            (0, 0) => {}
            (input, 0) if self.protocol == Protocol::Gemini => self.count(input, self.event.output_tokens, true),
            (input, output) => self.count(input, output, false),
        }
    }

    fn finish(&mut self, error: &str) -> impl Future<Output = ()> + use<> {
        let duration_nanos = self.started.elapsed().as_nanos().try_into().unwrap_or(u64::MAX);
        let event = std::mem::take(&mut self.event);
        let error = if event.denial.is_some() { String::new() } else { error.into() };
        let logged = self.run.log(Kind::ModelCall(ModelCall { duration_nanos, error, ..event }));
        self.permit = None;
        async { logged.await.unwrap_or_else(|error| tracing::error!("{error}")) }
    }

    pub(crate) async fn fail(&mut self, problem: Problem) -> Problem {
        if problem.code == "denied" {
            self.event.denial = Some(Denial {
                operation: "model".into(),
                action: "request".into(),
                target: self.event.model.clone(),
                rule: BUILT_IN.into(),
                message: problem.message.clone(),
                ..Denial::default()
            });
        }
        self.finish(&problem.message).await;
        problem
    }

    pub(crate) async fn relay(
        mut self,
        response: Response<Body>,
        wants_usage: bool,
    ) -> Result<Response<Body>, Problem> {
        let (mut parts, body) = response.into_parts();
        self.event.status = parts.status.as_u16().into();
        if parts.status.is_success() {
            self.count(self.prompt_estimate, 0, true);
        }
        let kind = parts.headers.remove(CONTENT_TYPE);
        let is_stream = kind.as_ref().is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        let mut response = if is_stream && parts.status.is_success() {
            self.stream(body, wants_usage)
        } else {
            json_reply(parts.status, self.read_whole(body, parts.status).await?)
        };
        if let Some(kind) = kind {
            response.headers_mut().insert(CONTENT_TYPE, kind);
        }
        if let Some(time) = parts.headers.remove(RETRY_AFTER) {
            response.headers_mut().insert(RETRY_AFTER, time);
        }
        Ok(response)
    }

    async fn read_whole(mut self, body: Body, status: StatusCode) -> Result<Bytes, Problem> {
        let answer = match collect(body).await {
            Ok(answer) => answer,
            Err(problem) => return Err(self.fail(problem).await),
        };
        if status.is_success() {
            if self.is_free {
                self.count(0, 0, false);
            } else {
                self.count(self.prompt_estimate, estimate(answer.len()), true);
                self.record_usage(Usage::of_answer(&answer));
            }
            self.finish("").await;
        } else {
            self.finish(&format!("the server answered {status}")).await;
        }
        Ok(Bytes::from_owner(Undelivered { answer, _slot: self.slot.take() }))
    }

    fn stream(mut self, body: Body, wants_usage: bool) -> Response<Body> {
        let (sink, frames) = mpsc::channel(1);
        Arc::clone(&self.run).spawn(async move {
            let forwarded = tokio::select! {
                forwarded = self.forward_body(body, wants_usage, &sink) => forwarded,
                () = sink.closed() => return,
            };
            // Log before sending the last bytes. Once the client has them it may exit, and its run may end.
            let last = match forwarded {
                Ok(last) => {
                    self.finish("").await;
                    last
                }
                Err(problem) => self.fail(problem).await.to_event(self.protocol).into(),
            };
            let _ = sink.send(Ok(Frame::data(last.into()))).await;
        });
        Response::new(StreamBody::new(ReceiverStream::new(frames)).boxed())
    }

    /// Forwards and meters the events of a stream. The last events are returned instead of being sent.
    async fn forward_body(&mut self, mut body: Body, wants_usage: bool, sink: &BodySender) -> Result<Vec<u8>, Problem> {
        let mut splitter = sse::Splitter::default();
        let mut is_complete = false;
        let mut held = Vec::new();
        while let Some(frame) = body.frame().await {
            let bytes = frame.map_err(|error| interrupted(&error))?.into_data().unwrap_or_default();
            for event in splitter.push(&bytes).map_err(|error| interrupted(&error))? {
                let chunk = Chunk::parse(self.protocol, &event.data);
                self.record_chunk(&chunk)?;
                is_complete |= chunk.ends_answer;
                if chunk.ends_stream {
                    // Drain the reply, or its `http_response` event would say that it was abandoned.
                    let _ = tokio::time::timeout(DRAIN_TIMEOUT, async { while body.frame().await.is_some() {} }).await;
                    return Ok([held, event.raw].concat());
                }
                // A client that did not ask for the usage expects a choice in every chunk.
                if wants_usage || !chunk.is_only_usage {
                    held.extend(event.raw);
                }
                // Hold back the end of the answer until the server has reported its usage. Otherwise the client could
                // disconnect and pay only the estimate.
                if !held.is_empty() && (!is_complete || held.len() > MAX_HELD_BYTES) {
                    let _ = sink.send(Ok(Frame::data(std::mem::take(&mut held).into()))).await;
                }
            }
        }
        if is_complete { Ok(held) } else { Err(interrupted(&"the connection was closed")) }
    }

    /// Meters one chunk of a stream. Fails if it has used up the budget.
    fn record_chunk(&mut self, chunk: &Chunk) -> Result<(), Problem> {
        let new = estimate(chunk.new_bytes);
        if new > 0 {
            self.count(self.event.input_tokens, self.event.output_tokens.saturating_add(new), true);
        }
        if let Some(usage) = chunk.usage {
            self.record_usage(usage);
        }
        // The budget is exhausted if this answer alone has exceeded it, or if other requests have used up the rest.
        let is_spent =
            |left: u64| self.event.output_tokens > left || (self.charged < left && self.budget.left() == Some(0));
        if new > 0
            && !chunk.ends_answer
            && self.left.is_some_and(is_spent)
            && let Some(limit) = self.budget.tightest()
        {
            return Err(self.budget_exhausted(limit));
        }
        Ok(())
    }
}

async fn collect(mut body: Body) -> Result<Bytes, Problem> {
    let mut answer = Vec::new();
    while let Some(frame) = body.frame().await {
        answer.extend_from_slice(&frame.map_err(|error| interrupted(&error))?.into_data().unwrap_or_default());
        if answer.len() > MAX_ANSWER_BYTES {
            return Err(Fault::Failed(format!("the model's answer is over {} MiB", MAX_ANSWER_BYTES >> 20)).into());
        }
    }
    Ok(answer.into())
}

fn interrupted(cause: &dyn std::fmt::Display) -> Problem {
    Fault::Failed(format!("the model's server broke off its answer: {cause}")).into()
}
