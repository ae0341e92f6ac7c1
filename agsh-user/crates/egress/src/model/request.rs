//! Checks and rewrites a client's request to the model. Only the top-level fields are parsed out; their values stay raw
//! JSON.

use std::collections::BTreeMap;

use agsh_api::json_shape::{Cause, MAX_FIELDS, Members, Mismatch};
use http_body_util::BodyExt as _;
use hyper::body::Incoming;
use hyper::header::{HeaderMap, HeaderName};
use hyper::{Request, StatusCode};
use serde::{Deserialize, Deserializer as _, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::model::problem::Problem;
use crate::model::route::{Protocol, Route};
use crate::request::read_whole;

/// The size limit of a request, which is enough for a million tokens of text or a few images.
const MAX_BODY_BYTES: usize = 16 << 20;
const OUTPUT_LIMITS: [&str; 3] = ["max_tokens", "max_completion_tokens", "max_output_tokens"];

/// The only headers of a client's that are forwarded. Others could select an account or a model.
const ANTHROPIC_HEADERS: [&str; 2] = ["anthropic-version", "anthropic-beta"];
/// Gemini's names for the object that has its limits, for the limit on output, and for the number of answers.
const GEMINI_CONFIG: [&str; 2] = ["generationConfig", "generation_config"];
const GEMINI_OUTPUT_LIMIT: [&str; 2] = ["maxOutputTokens", "max_output_tokens"];
const GEMINI_ANSWERS: [&str; 2] = ["candidateCount", "candidate_count"];

type Fields = BTreeMap<String, Box<RawValue>>;

pub(crate) struct ModelRequest {
    pub route: Route,
    /// Those of the client's headers that are forwarded.
    pub headers: HeaderMap,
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
        Cause::Form => format!("`{path}` is not in a form that agsh can check; write it as the provider's SDKs do"),
    };
    Problem { status: StatusCode::FORBIDDEN, code: "denied", message }
}

pub(crate) fn no_route(protocol: Protocol) -> Problem {
    Problem { status: StatusCode::NOT_FOUND, ..Problem::invalid(format!("the gateway takes {}", protocol.routes())) }
}

impl ModelRequest {
    pub(crate) async fn read(request: Request<Incoming>) -> Result<Self, Problem> {
        let route = Route::find(request.uri()).ok_or_else(|| no_route(Protocol::of(request.uri().path())))?;
        let is_forwarded =
            |name: &HeaderName| route.protocol == Protocol::Anthropic && ANTHROPIC_HEADERS.contains(&name.as_str());
        let forwarded = request.headers().iter().filter(|(name, _)| is_forwarded(name));
        let headers = forwarded.map(|(name, value)| (name.clone(), value.clone())).collect();
        let body =
            read_whole(request.into_body().map_err(Into::into).boxed(), MAX_BODY_BYTES).await.ok_or_else(|| {
                Problem {
                    status: StatusCode::PAYLOAD_TOO_LARGE,
                    ..Problem::invalid(format!(
                        "the request is over {} MiB, or did not arrive whole",
                        MAX_BODY_BYTES >> 20
                    ))
                }
            })?;
        Ok(Self { headers, ..Self::parse(route, &body)? })
    }

    fn parse(route: Route, body: &[u8]) -> Result<Self, Problem> {
        let members = if route.protocol == Protocol::Gemini { Members::EitherCase } else { Members::Lowercase };
        // The parser's message could quote the request, and this error is logged, so only its position is used.
        let malformed = |error: serde_json::Error| {
            Problem::invalid(format!(
                "the request is not a JSON object of up to {MAX_FIELDS} fields, each named once and in small letters \
                 (line {}, column {})",
                error.line(),
                error.column()
            ))
        };
        let checked = serde_json::Deserializer::from_slice(body).deserialize_map(members).map_err(malformed)?;
        route.allowed.check(&checked, members).map_err(denied)?;
        let fields = match members {
            Members::Lowercase => checked.into_iter().map(|(name, value)| (name, value.to_owned())).collect(),
            // The server gets the names as the client wrote them.
            Members::EitherCase => serde_json::from_slice(body).map_err(malformed)?,
        };
        let mut model_request =
            Self { route, headers: HeaderMap::new(), wants_usage: false, bytes: body.len(), fields };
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

    fn gemini_config(&self) -> Option<(&'static str, Value)> {
        GEMINI_CONFIG.into_iter().find_map(|name| Some((name, self.get(name)?)))
    }

    /// Whether the request asks for several answers, each of which could use up the whole budget.
    pub(crate) fn asks_for_several_answers(&self) -> bool {
        let config = self.gemini_config().map(|(_, config)| config).unwrap_or_default();
        GEMINI_ANSWERS.iter().any(|name| !config[name].is_null() && config[name] != 1)
            || ["n", "best_of"].into_iter().any(|name| self.is_set(name) && self.get(name) != Some(1))
    }

    /// Returns the body to send to a server. It names the model `name`, asks a stream to report its usage, and caps any
    /// output limit at `max_output_tokens`.
    pub(crate) fn body_for(&self, name: &str, max_output_tokens: Option<u64>) -> Vec<u8> {
        #[derive(Serialize)]
        #[serde(untagged)]
        enum Field<'a> {
            Given(&'a RawValue),
            Set(Value),
        }
        let mut fields: BTreeMap<_, _> =
            self.fields.iter().map(|(name, value)| (name.as_str(), Field::Given(value))).collect();
        // Gemini has the model's name in the URL.
        if self.route.protocol != Protocol::Gemini {
            fields.insert("model", Field::Set(name.into()));
        }
        if let Some(((name, mut config), most)) = self.gemini_config().zip(max_output_tokens) {
            for limit in GEMINI_OUTPUT_LIMIT {
                if !config[limit].is_null() && config[limit].as_u64().is_none_or(|asked| asked > most) {
                    config[limit] = most.into();
                }
            }
            fields.insert(name, Field::Set(config));
        }
        if self.is_set("stream") && self.route.ending.ends_with("/completions") {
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
