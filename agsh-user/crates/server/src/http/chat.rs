//! The two routes for chat, which show one turn whole or as it happens.

use std::convert::Infallible;

use agsh_api::chat_step::Step;
use agsh_api::constants::BUDGET_SPENT;
use agsh_base::{output, text};
use agsh_broker::control::random_hex;
use agsh_broker::{ControlError, EventStream, Principal, Scope};
use axum::extract::State;
use axum::extract::rejection::JsonRejection;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse as _;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::{Extension, Json};
use futures_util::{StreamExt as _, stream};
use serde_json::{Value, json};

use crate::chat::ag_ui::{self, Input};
use crate::chat::turn::Happening;
use crate::http::api::Who;
use crate::http::reply::{self, Reply};
use crate::http::site::Site;

/// A client sends the whole conversation with each turn.
pub(crate) const MAX_BODY_BYTES: usize = 4 << 20;

/// What an answer in one piece lists, and the broker therefore holds.
const MAX_CALLS: usize = 4096;
const MAX_NOTICES: usize = 64;
const MAX_NAME_BYTES: usize = 64;

type Body = Result<Json<Input>, JsonRejection>;

/// A client needs the model's words as they are, so these are escaped as JSON and not spelled out.
fn exactly(value: &Value) -> String {
    output::json(value).unwrap_or_default()
}

async fn take_turn(site: &Site, person: &Principal, input: Input) -> Result<EventStream<Happening>, ControlError> {
    person.needs(Scope::Chat)?;
    site.chats.take_turn(&site.control, person, input.into_turn().map_err(ControlError::Invalid)?).await
}

pub(crate) async fn terms(State(site): State<Site>, Extension(person): Who) -> Reply {
    Ok(reply::json(&site.control.chat_terms(&person, "")?))
}

pub(crate) async fn answer(State(site): State<Site>, Extension(person): Who, body: Body) -> Reply {
    let mut turn = take_turn(&site, &person, body?.0).await?;
    let mut whole = json!({});
    let mut calls = Vec::new();
    let mut status = StatusCode::OK;
    let mut returned = None;
    let mut notices = Vec::new();
    while let Some(happening) = turn.next().await {
        match happening? {
            Happening::Started(run) => whole["run_id"] = run.to_string().into(),
            Happening::Step(Step::Call { .. }) if calls.len() == MAX_CALLS => {
                return Err(
                    ControlError::Exhausted(format!("an answer in one piece may take {MAX_CALLS} calls")).into()
                );
            }
            Happening::Step(Step::Call { name, .. }) => {
                calls.push(json!({ "name": &name[..name.floor_char_boundary(MAX_NAME_BYTES)] }));
            }
            Happening::Step(Step::Result { is_error, .. }) => {
                if let Some(call) = calls.last_mut() {
                    call["is_error"] = is_error.into();
                }
            }
            Happening::Step(Step::Answer { text, tokens }) => {
                whole["answer"] = text.into();
                whole["tokens"] = tokens.into();
            }
            Happening::Step(Step::Failed { code, message }) => {
                status = if code == BUDGET_SPENT { StatusCode::PAYMENT_REQUIRED } else { StatusCode::BAD_GATEWAY };
                whole["code"] = code.into();
                whole["error"] = message.into();
            }
            Happening::Interrupt { request, call_id, expires_unix_nano } => {
                whole["interrupts"] = json!([ag_ui::interrupt(&request, &call_id, expires_unix_nano)]);
            }
            Happening::Step(Step::Replied { extra }) => returned = ag_ui::encode(&extra),
            Happening::Step(Step::Shortened { message }) if notices.len() < MAX_NOTICES => {
                notices.push(text::clip(&message));
            }
            Happening::Step(
                Step::Text { .. } | Step::Proposed { .. } | Step::Shortened { .. } | Step::Asked { .. },
            ) => {}
        }
    }
    if let Some(returned) = returned
        && whole["answer"].is_string()
    {
        whole["encrypted_value"] = returned.into();
    }
    if !notices.is_empty() {
        whole["shortened"] = notices.into();
    }
    whole["tool_calls"] = calls.into();
    Ok((status, [(header::CONTENT_TYPE, "application/json")], exactly(&whole)).into_response())
}

pub(crate) async fn stream(State(site): State<Site>, Extension(person): Who, body: Body) -> Reply {
    let input = body?.0;
    let mut projection = input.projection(random_hex::<8>()?);
    let start = projection.start();
    let turn = take_turn(&site, &person, input).await?;
    let ended =
        |why: ControlError| Happening::Step(Step::Failed { code: "not_allowed".into(), message: why.to_string() });
    let events = turn.flat_map(move |happening| stream::iter(projection.events(happening.unwrap_or_else(ended))));
    let frames = stream::iter([start])
        .chain(events)
        .map(|event| Ok::<_, Infallible>(sse::Event::default().data(exactly(&event))));
    Ok(Sse::new(frames).keep_alive(KeepAlive::default()).into_response())
}
