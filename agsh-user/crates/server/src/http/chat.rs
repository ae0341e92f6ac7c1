//! The chat routes. One returns a whole turn as a single response, and the other streams it as AG-UI events.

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
use crate::chat::turn::TurnEvent;
use crate::http::api::Authenticated;
use crate::http::reply::{self, Reply};
use crate::http::state::ListenerState;

/// Larger than for other routes, because a client sends the whole conversation with each turn.
pub(crate) const MAX_BODY_BYTES: usize = 4 << 20;

/// These three limits bound what the broker buffers for a non-streaming response.
const MAX_CALLS: usize = 4096;
const MAX_NOTICES: usize = 64;
const MAX_NAME_BYTES: usize = 64;

type Body = Result<Json<Input>, JsonRejection>;

/// Serializes `value` with control characters as JSON escapes. Unlike [`reply::json`], this is lossless: a client needs
/// the model's exact text.
fn verbatim_json(value: &Value) -> String {
    output::json(value).unwrap_or_default()
}

async fn take_turn(
    state: &ListenerState,
    principal: &Principal,
    input: Input,
) -> Result<EventStream<TurnEvent>, ControlError> {
    principal.require_scope(Scope::Chat)?;
    state.chats.take_turn(&state.control, principal, input.into_turn().map_err(ControlError::Invalid)?).await
}

pub(crate) async fn terms(State(state): State<ListenerState>, Extension(principal): Authenticated) -> Reply {
    Ok(reply::json(&state.control.chat_terms(&principal, "")?))
}

pub(crate) async fn answer(
    State(state): State<ListenerState>,
    Extension(principal): Authenticated,
    body: Body,
) -> Reply {
    let mut turn = take_turn(&state, &principal, body?.0).await?;
    let mut response = json!({});
    let mut calls = Vec::new();
    let mut status = StatusCode::OK;
    let mut encrypted_value = None;
    let mut notices = Vec::new();
    while let Some(event) = turn.next().await {
        match event? {
            TurnEvent::Started(run) => response["run_id"] = run.to_string().into(),
            TurnEvent::Step(Step::Call { .. }) if calls.len() == MAX_CALLS => {
                return Err(
                    ControlError::Exhausted(format!("an answer in one piece may take {MAX_CALLS} calls")).into()
                );
            }
            TurnEvent::Step(Step::Call { name, .. }) => {
                calls.push(json!({ "name": &name[..name.floor_char_boundary(MAX_NAME_BYTES)] }));
            }
            TurnEvent::Step(Step::Result { is_error, .. }) => {
                if let Some(call) = calls.last_mut() {
                    call["is_error"] = is_error.into();
                }
            }
            TurnEvent::Step(Step::Answer { text, tokens }) => {
                response["answer"] = text.into();
                response["tokens"] = tokens.into();
            }
            TurnEvent::Step(Step::Failed { code, message }) => {
                status = if code == BUDGET_SPENT { StatusCode::PAYMENT_REQUIRED } else { StatusCode::BAD_GATEWAY };
                response["code"] = code.into();
                response["error"] = message.into();
            }
            TurnEvent::Interrupt { request, call_id, expires_unix_nano } => {
                response["interrupts"] = json!([ag_ui::interrupt(&request, &call_id, expires_unix_nano)]);
            }
            TurnEvent::Step(Step::Replied { extra }) => encrypted_value = ag_ui::encode(&extra),
            TurnEvent::Step(Step::Shortened { message }) if notices.len() < MAX_NOTICES => {
                notices.push(text::clip(&message));
            }
            TurnEvent::Step(
                Step::Text { .. } | Step::Proposed { .. } | Step::Shortened { .. } | Step::Asked { .. },
            ) => {}
        }
    }
    if let Some(encrypted_value) = encrypted_value
        && response["answer"].is_string()
    {
        response["encrypted_value"] = encrypted_value.into();
    }
    if !notices.is_empty() {
        response["shortened"] = notices.into();
    }
    response["tool_calls"] = calls.into();
    Ok((status, [(header::CONTENT_TYPE, "application/json")], verbatim_json(&response)).into_response())
}

pub(crate) async fn stream(
    State(state): State<ListenerState>,
    Extension(principal): Authenticated,
    body: Body,
) -> Reply {
    let input = body?.0;
    let mut encoder = input.encoder(random_hex::<8>()?);
    let start = encoder.start();
    let turn = take_turn(&state, &principal, input).await?;
    let ended =
        |why: ControlError| TurnEvent::Step(Step::Failed { code: "not_allowed".into(), message: why.to_string() });
    let events = turn.flat_map(move |event| stream::iter(encoder.events(event.unwrap_or_else(ended))));
    let frames = stream::iter([start])
        .chain(events)
        .map(|event| Ok::<_, Infallible>(sse::Event::default().data(verbatim_json(&event))));
    Ok(Sse::new(frames).keep_alive(KeepAlive::default()).into_response())
}
