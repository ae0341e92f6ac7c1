//! The model gateway, which a run's programs use as a server of OpenAI's, Anthropic's or Gemini's protocol. It adds the
//! API key, meters tokens, retries temporary failures, and switches to the fallback server if the main one is
//! unavailable.

mod meter;
mod problem;
pub(crate) mod request;
mod retry;
mod route;
mod usage;

use std::sync::{Arc, Mutex};

use agsh_api::http::bearer_token;
use agsh_base::sync::lock;
use agsh_policy::{Model, Server, Target};
use bytes::Bytes;
use http_body_util::{BodyExt as _, Full};
use hyper::body::Incoming;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue, USER_AGENT};
use hyper::{Method, Request, Response, StatusCode};
use serde_json::{Value, json};
use subtle::ConstantTimeEq as _;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::connection::Pool;
use crate::context::RunContext;
use crate::exchange::HttpClient;
use crate::model::meter::Meter;
use crate::model::problem::{Problem, json_reply};
use crate::model::request::ModelRequest;
use crate::model::route::Protocol;
use crate::outgoing::{Outgoing, SecretChoice};
use crate::request::{Body, Fault, Via};
use crate::shared;

/// The most model requests of a run that are served at once. Others wait, since each request and its answer are held in
/// memory.
const MAX_CONCURRENT_REQUESTS: usize = 4;

/// The model gateway of one run.
pub(crate) struct ModelGateway {
    run: Arc<RunContext>,
    client: Arc<HttpClient>,
    slots: Arc<Semaphore>,
    /// Until this time, requests skip the main server and go straight to the fallback.
    fallback_until: Mutex<Option<Instant>>,
}

impl ModelGateway {
    pub(crate) fn new(run: Arc<RunContext>, client: Arc<HttpClient>) -> Self {
        Self { run, client, slots: Arc::new(Semaphore::new(MAX_CONCURRENT_REQUESTS)), fallback_until: Mutex::default() }
    }

    /// Answers a request that is addressed to the gateway itself.
    pub(super) async fn serve_model(&self, request: Request<Incoming>, pool: &Pool) -> Response<Body> {
        let protocol = Protocol::of(request.uri().path());
        let mut response = self
            .try_model(request, protocol, pool)
            .await
            .unwrap_or_else(|problem| json_reply(problem.status, problem.to_json(protocol).to_string()));
        if !response.status().is_success() {
            // Without this header, OpenAI's clients would retry on top of the gateway's own retries.
            response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
        }
        response
    }

    async fn try_model(
        &self,
        request: Request<Incoming>,
        protocol: Protocol,
        pool: &Pool,
    ) -> Result<Response<Body>, Problem> {
        self.check_key(request.headers())?;
        let evaluator = self.run.evaluator()?;
        let model =
            evaluator.sealed().model.as_ref().ok_or_else(|| Problem::invalid("the run's manifest has no [model]"))?;
        if request.method() == Method::GET
            && let Some(listing) = listing(model, request.uri().path())
        {
            return Ok(json_reply(StatusCode::OK, listing.to_string()));
        }
        // Engines probe for the routes of various local servers, so an unknown route is not logged.
        if request.method() != Method::POST || !request.uri().path().starts_with("/v1") {
            return Err(request::no_route(protocol));
        }
        let slot = Arc::clone(&self.slots).acquire_owned().await;
        let mut meter = Meter::new(&self.run, &model.main, protocol, slot.ok())?;
        let answered = async {
            let model_request = ModelRequest::read(request).await?;
            meter.charge_request(&model_request)?;
            Ok((self.send_with_fallback(model, &model_request, &mut meter, pool).await?, model_request))
        };
        match answered.await {
            Ok((response, model_request)) => meter.relay(response, model_request.wants_usage).await,
            Err(problem) => Err(meter.fail(problem).await),
        }
    }

    /// Checks the client's API key. A key is needed only in the tier in which other processes can reach the gateway.
    fn check_key(&self, headers: &HeaderMap) -> Result<(), Problem> {
        let Some(gateway) = self.run.gateway.as_ref().filter(|gateway| gateway.password.is_some()) else {
            return Ok(());
        };
        let key = gateway.model_key();
        let named = ["x-api-key", "x-goog-api-key"].into_iter().filter_map(|name| headers.get(name)?.to_str().ok());
        if named.chain(bearer_token(headers)).any(|given| given.as_bytes().ct_eq(key.as_bytes()).into()) {
            return Ok(());
        }
        Err(Problem {
            status: StatusCode::UNAUTHORIZED,
            code: "invalid_api_key",
            message: "this gateway is for one run; send its OPENAI_API_KEY, ANTHROPIC_AUTH_TOKEN or GEMINI_API_KEY"
                .into(),
        })
    }

    async fn send_with_fallback(
        &self,
        model: &Model,
        model_request: &ModelRequest,
        meter: &mut Meter,
        pool: &Pool,
    ) -> Result<Response<Body>, Fault> {
        let Some(fallback) = &model.fallback else {
            return self.send_with_retries(&model.main, model_request, meter, pool).await.answer;
        };
        if lock(&self.fallback_until).is_none_or(|until| until <= Instant::now()) {
            let last = self.send_with_retries(&model.main, model_request, meter, pool).await;
            let Some(cooldown) = last.cooldown else { return last.answer };
            *lock(&self.fallback_until) = Some(Instant::now() + cooldown);
        }
        meter.fall_back(fallback);
        self.send_with_retries(fallback, model_request, meter, pool).await.answer
    }

    async fn send_with_retries(
        &self,
        server: &Server,
        model_request: &ModelRequest,
        meter: &mut Meter,
        pool: &Pool,
    ) -> retry::FinalAnswer {
        let mut attempts = retry::Attempts::default();
        loop {
            meter.begin_attempt();
            let answer = self.send(server, model_request, meter.max_output_tokens(), pool).await;
            // After a timeout the server may still have done the work, so that attempt stays charged.
            if !matches!(answer, Err(Fault::TimedOut(_))) {
                meter.refund_attempt();
            }
            match attempts.evaluate(answer) {
                Ok(last) => return last,
                Err(delay) => tokio::time::sleep(delay).await,
            }
        }
    }

    /// Makes one attempt.
    async fn send(
        &self,
        server: &Server,
        model_request: &ModelRequest,
        max_output_tokens: Option<u64>,
        pool: &Pool,
    ) -> Result<Response<Body>, Fault> {
        let body = model_request.body_for(&server.name, max_output_tokens);
        let mut headers = model_request.headers.clone();
        headers.extend([
            (CONTENT_TYPE, HeaderValue::from_static("application/json")),
            (CONTENT_LENGTH, body.len().into()),
            (USER_AGENT, HeaderValue::from_static(shared::USER_AGENT)),
        ]);
        let outgoing = Outgoing {
            method: Method::POST,
            target: Target::parse(&model_request.route.url_at(server)).map_err(Fault::Invalid)?,
            headers,
            body: Full::new(Bytes::from(body)).map_err(Into::into).boxed(),
            secret: SecretChoice::OfRule(Box::new(server.rule.clone())),
            via: Via::Model,
            upgrade: None,
        };
        self.client.exchange(outgoing, pool).await
    }
}

/// Answers `GET /v1/models` and the paths beneath it. Only the run's model is listed, whatever else the key could
/// reach.
fn listing(model: &Model, path: &str) -> Option<Value> {
    let one = json!({ "id": model.main.name, "object": "model", "created": 0, "owned_by": "agsh" });
    match path.strip_prefix("/v1/models")? {
        "" | "/" => Some(json!({ "object": "list", "data": [one] })),
        rest => rest.starts_with('/').then_some(one),
    }
}
