//! Checks and rewrites a client's request to the model. Only the top-level fields are parsed out; their values stay raw
//! JSON.

use std::collections::BTreeMap;

use agsh_api::json_shape::{self, Cause, MAX_FIELDS, Members, Mismatch};
use agsh_api::model_allowlist::ROUTES;
use http_body_util::{BodyExt as _, Limited};
use hyper::body::Incoming;
use hyper::{Request, StatusCode};
use serde::{Deserialize, Deserializer as _, Serialize};
use serde_json::value::RawValue;

use crate::model::problem::Problem;
use crate::request::CLIENT_TIMEOUT;

/// The size limit of a request, which is enough for a million tokens of text or a few images.
const MAX_BODY_BYTES: usize = 16 << 20;
const OUTPUT_LIMITS: [&str; 3] = ["max_tokens", "max_completion_tokens", "max_output_tokens"];

type Fields = BTreeMap<String, Box<RawValue>>;

pub(crate) struct ModelRequest {
    /// The route, which is appended to the server's base URL.
    pub path: &'static str,
    /// Whether the client itself asked for a stream to end with its usage.
    pub wants_usage: bool,
    pub bytes: usize,
    fields: Fields,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: bool,
}

fn denied(Mismatch { path, cause }: Mismatch) -> Problem {
    let path = path.trim_start_matches('.');
    let message = match cause {
        Cause::Field => format!("`{path}` might have the provider do what agsh cannot check; leave it out"),
        Cause::Type(kind) => format!(
            "`{path}` has the type `{kind}`, with which the provider might act outside the sandbox or read what it has \
             stored; offer only tools that the client runs, and send all content in the request"
        ),
        Cause::Link => format!("the provider would fetch a link in `{path}`; send the content as a data: URL"),
        Cause::Reference => format!(
            "`{path}` leaves its content, or where it runs, to the provider; send it whole, and reasoning with its \
             `encrypted_content`"
        ),
        Cause::Form => format!("`{path}` is not in a form that agsh can check; write it as OpenAI's SDKs do"),
    };
    Problem { status: StatusCode::FORBIDDEN, code: "denied", message }
}

pub(crate) fn no_route() -> Problem {
    let paths = ROUTES.each_ref().map(|(path, _)| *path).join(", ");
    let message = format!("beneath /v1 the gateway takes only GET /models, and POST {paths}");
    Problem { status: StatusCode::NOT_FOUND, ..Problem::invalid(message) }
}

impl ModelRequest {
    pub(crate) async fn read(request: Request<Incoming>) -> Result<Self, Problem> {
        let asked = request.uri().path().strip_prefix("/v1");
        let (path, allowed) = ROUTES.iter().find(|(path, _)| asked == Some(path)).ok_or_else(no_route)?;
        let body =
            tokio::time::timeout(CLIENT_TIMEOUT, Limited::new(request.into_body(), MAX_BODY_BYTES).collect()).await;
        let body = body.ok().and_then(Result::ok).ok_or_else(|| Problem {
            status: StatusCode::PAYLOAD_TOO_LARGE,
            ..Problem::invalid(format!("the request is over {} MiB, or did not arrive whole", MAX_BODY_BYTES >> 20))
        })?;
        Self::parse(path, allowed, &body.to_bytes())
    }

    fn parse(path: &'static str, allowed: &json_shape::Fields, body: &[u8]) -> Result<Self, Problem> {
        // The parser's message could quote the request, and this error is logged, so only its position is used.
        let fields = serde_json::Deserializer::from_slice(body).deserialize_map(Members).map_err(|error| {
            Problem::invalid(format!(
                "the request is not a JSON object of up to {MAX_FIELDS} fields, each named once and in small letters (line {}, column {})",
                error.line(),
                error.column()
            ))
        })?;
        allowed.check(&fields).map_err(denied)?;
        let fields = fields.into_iter().map(|(name, value)| (name, value.to_owned())).collect();
        let mut model_request = Self { path, wants_usage: false, bytes: body.len(), fields };
        model_request.wants_usage =
            model_request.get("stream_options").is_some_and(|options: StreamOptions| options.include_usage);
        Ok(model_request)
    }

    fn get<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Option<T> {
        serde_json::from_str(self.fields.get(name)?.get()).ok()
    }

    fn is_set(&self, name: &str) -> bool {
        self.fields.get(name).is_some_and(|value| !["null", "false"].contains(&value.get()))
    }

    /// Whether the request asks for several answers, each of which could use up the whole budget.
    pub(crate) fn asks_for_several_answers(&self) -> bool {
        ["n", "best_of"].into_iter().any(|name| self.is_set(name) && self.get(name) != Some(1))
    }

    /// Returns the body to send to a server. It names the model `name`, asks a stream to report its usage, and caps any
    /// output limit at `max_output_tokens`.
    pub(crate) fn body_for(&self, name: &str, max_output_tokens: Option<u64>) -> Vec<u8> {
        #[derive(Serialize)]
        #[serde(untagged)]
        enum Field<'a> {
            Given(&'a RawValue),
            Set(serde_json::Value),
        }
        let mut fields: BTreeMap<_, _> =
            self.fields.iter().map(|(name, value)| (name.as_str(), Field::Given(value))).collect();
        fields.insert("model", Field::Set(name.into()));
        if self.is_set("stream") && self.path.ends_with("/completions") {
            fields.insert("stream_options", Field::Set(serde_json::json!({ "include_usage": true })));
        }
        // Lower the limits that the client set, but add none: servers name the limit differently, and refuse a value
        // that is too high.
        for limit in OUTPUT_LIMITS.into_iter().filter(|limit| self.is_set(limit)) {
            if let Some(most) = max_output_tokens.filter(|&most| self.get(limit).is_none_or(|asked: u64| asked > most))
            {
                fields.insert(limit, Field::Set(most.into()));
            }
        }
        serde_json::to_vec(&fields).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests;
