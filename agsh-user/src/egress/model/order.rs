//! A request for the model, checked and rewritten. Only its top level is parsed.

use std::collections::BTreeMap;

use http_body_util::{BodyExt as _, Limited};
use hyper::body::Incoming;
use hyper::{Request, StatusCode};
use serde::de::{Error as _, MapAccess, Visitor};
use serde::{Deserialize, Deserializer as _, Serialize};
use serde_json::value::RawValue;

use super::{Problem, links};
use crate::egress::proxy::OPENING;

/// A million tokens of text, or a few images.
const MAX_BODY_BYTES: usize = 16 << 20;
const MAX_FIELDS: usize = 128;
/// A key opens more of a provider than these, such as stored files and other people's answers.
const PATHS: [&str; 4] = ["/chat/completions", "/completions", "/responses", "/embeddings"];
const OUTPUT_LIMITS: [&str; 3] = ["max_tokens", "max_completion_tokens", "max_output_tokens"];
/// With one of these the provider would reach the network for the run, choose another model, read what is stored
/// under the key, or work on unmetered.
const REFUSED: [&str; 9] = [
    "background",
    "conversation",
    "data_sources",
    "mcp_servers",
    "models",
    "plugins",
    "previous_response_id",
    "search_parameters",
    "web_search_options",
];

type Fields = BTreeMap<String, Box<RawValue>>;

pub struct Order {
    /// What follows the server's URL.
    pub path: &'static str,
    /// Whether the client itself asked for a stream to end with its usage.
    pub wants_usage: bool,
    pub bytes: usize,
    fields: Fields,
}

#[derive(Deserialize)]
struct Tool {
    r#type: ToolKind,
}

/// All but the last are tools that the client runs.
#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum ToolKind {
    Function,
    Custom,
    Namespace,
    LocalShell,
    ApplyPatch,
    ToolSearch,
    #[serde(other)]
    Hosted,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: bool,
}

struct TopLevel;

impl<'de> Visitor<'de> for TopLevel {
    type Value = Fields;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Fields, A::Error> {
        let mut fields = Fields::new();
        while let Some((name, value)) = map.next_entry::<String, _>()? {
            // Some servers match names whatever their case, and would take `Model` for `model`.
            if fields.len() == MAX_FIELDS || name.contains(|c: char| !c.is_ascii() || c.is_ascii_uppercase()) {
                return Err(A::Error::custom(format!("it may have {MAX_FIELDS} fields, named in small letters")));
            }
            fields.insert(name, value);
        }
        Ok(fields)
    }
}

fn denied(message: String) -> Problem {
    Problem { status: StatusCode::FORBIDDEN, code: "denied", message }
}

pub fn no_route() -> Problem {
    let message = format!("beneath /v1 the gateway takes only GET /models, and POST {}", PATHS.join(", "));
    Problem { status: StatusCode::NOT_FOUND, ..Problem::invalid(message) }
}

impl Order {
    pub async fn read(request: Request<Incoming>) -> Result<Self, Problem> {
        let asked = request.uri().path().strip_prefix("/v1");
        let path = PATHS.into_iter().find(|path| asked == Some(path)).ok_or_else(no_route)?;
        let body = tokio::time::timeout(OPENING, Limited::new(request.into_body(), MAX_BODY_BYTES).collect()).await;
        let body = body.ok().and_then(Result::ok).ok_or_else(|| Problem {
            status: StatusCode::PAYLOAD_TOO_LARGE,
            ..Problem::invalid(format!("the request is over {} MiB, or did not arrive whole", MAX_BODY_BYTES >> 20))
        })?;
        Self::parse(path, &body.to_bytes())
    }

    fn parse(path: &'static str, body: &[u8]) -> Result<Self, Problem> {
        // The parser's own words could quote the request, and this message is logged.
        let fields = serde_json::Deserializer::from_slice(body).deserialize_map(TopLevel).map_err(|error| {
            Problem::invalid(format!(
                "the request is not a JSON object of up to {MAX_FIELDS} fields named in small letters (line {}, column {})",
                error.line(),
                error.column()
            ))
        })?;
        let mut order = Self { path, wants_usage: false, bytes: body.len(), fields };
        if let Some(name) =
            REFUSED.into_iter().chain((path == "/responses").then_some("prompt")).find(|name| order.is_set(name))
        {
            return Err(denied(format!("`{name}` would have the provider do what agsh cannot check; leave it out")));
        }
        let is_local = |tools: Vec<Tool>| tools.iter().all(|tool| tool.r#type != ToolKind::Hosted);
        if order.is_set("tools") && !order.get("tools").is_some_and(is_local) {
            return Err(denied("a tool that the provider runs, such as its web search, would act outside the cage; offer only functions".into()));
        }
        if !["messages", "input"].into_iter().filter_map(|name| order.fields.get(name)).all(|it| links::has_none(it)) {
            return Err(denied(
                "the provider would fetch a link in the conversation; send the content as a data: URL".into(),
            ));
        }
        order.wants_usage = order.get("stream_options").is_some_and(|options: StreamOptions| options.include_usage);
        Ok(order)
    }

    fn get<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Option<T> {
        serde_json::from_str(self.fields.get(name)?.get()).ok()
    }

    fn is_set(&self, name: &str) -> bool {
        self.fields.get(name).is_some_and(|value| !["null", "false"].contains(&value.get()))
    }

    /// Whether it asks for several answers, each of which could be as long as the budget allows.
    pub fn is_plural(&self) -> bool {
        ["n", "best_of"].into_iter().any(|name| self.is_set(name) && self.get(name) != Some(1))
    }

    /// The request as a server gets it: for the model `name`, with its usage, and within `most_output` tokens.
    pub fn body_for(&self, name: &str, most_output: Option<u64>) -> Vec<u8> {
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
        // None is added, since servers differ in its name and refuse one that is too high.
        for limit in OUTPUT_LIMITS.into_iter().filter(|limit| self.is_set(limit)) {
            if let Some(most) = most_output.filter(|&most| self.get(limit).is_none_or(|asked: u64| asked > most)) {
                fields.insert(limit, Field::Set(most.into()));
            }
        }
        serde_json::to_vec(&fields).unwrap_or_default()
    }
}
