//! The owned loop, and chat, which shows that loop to a person.
//!
//! The loop runs inside a run as an ordinary MCP client. It has no rights of its own and filters nothing.

pub mod ag_ui;
pub mod chat;
mod model;
mod tools;
mod waiting;

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::model::{Model, Reply, ToolCall};
use self::tools::{Outcome, Tools};
use crate::broker::control::PENDING;
use crate::egress::BUDGET_SPENT;

/// Ends a loop that has no budget.
pub const MAX_TURNS: u32 = 200;
pub const NO_MODEL: &str = "the manifest names no model; add [model] with a url and a name";
const INSTRUCTIONS: &str = "You work on a Linux machine through the tools that you are given. Use them to learn \
    what you need, and do not guess. When the task is done, or cannot be done, answer in plain words and call no tool.";

/// What the loop does, in order. It ends with an answer or a failure.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub enum Step {
    Text {
        delta: String,
    },
    Call {
        call_id: String,
        name: String,
        arguments: String,
    },
    Result {
        call_id: String,
        content: String,
        is_error: bool,
    },
    /// It waits for a line that says what was decided.
    Asked {
        request_id: String,
        call_id: String,
    },
    Answer {
        text: String,
        tokens: u64,
    },
    Failed {
        code: String,
        message: String,
    },
}

pub trait Audience {
    fn show(&mut self, step: Step);

    /// Waits for a person's word on a pending request, if there is a person. Otherwise the model can wait itself.
    fn await_decision(&mut self, _request_id: &str, _call_id: &str) -> Option<String> {
        None
    }
}

struct Stop {
    code: String,
    message: String,
}

impl Stop {
    fn new(code: &str, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into() }
    }
}

/// Carries on a conversation, in OpenAI's form, until the model answers. Returns whether it did.
pub async fn work(messages: Vec<Value>, max_turns: u32, audience: &mut impl Audience) -> bool {
    let ended = turns(messages, max_turns, audience).await;
    let is_answered = ended.is_ok();
    audience.show(ended.unwrap_or_else(|Stop { code, message }| Step::Failed { code, message }));
    is_answered
}

async fn turns(mut messages: Vec<Value>, max_turns: u32, audience: &mut impl Audience) -> Result<Step, Stop> {
    let (model, tools) = (Model::from_env()?, Tools::join().await?);
    let workspace = std::env::var("AGSH_WORKSPACE").unwrap_or_default();
    let system = format!("{INSTRUCTIONS} The workspace is {workspace}. {}", tools.instructions());
    messages.insert(0, json!({ "role": "system", "content": system }));
    let mut ids: HashSet<String> = messages.iter().filter_map(|it| Some(it["tool_call_id"].as_str()?.into())).collect();
    let mut tokens = 0_u64;
    for _ in 0..max_turns {
        // A grant can change the list.
        let offered = tools.list().await?;
        let Reply { text, mut calls, used, was_cut } =
            model.ask(&messages, &offered, |delta| audience.show(Step::Text { delta })).await?;
        tokens = tokens.saturating_add(used);
        if calls.is_empty() && was_cut {
            return Err(Stop::new("answer_cut", "the model ran out of room before it had answered"));
        }
        if calls.is_empty() {
            return Ok(Step::Answer { text, tokens });
        }
        for call in &mut calls {
            // Some servers give no ids, and some the same ones each time.
            let mut spare = (ids.len()..).map(|number| format!("call_{number}"));
            while call.id.is_empty() || !ids.insert(call.id.clone()) {
                call.id = spare.next().unwrap_or_default();
            }
        }
        let made: Vec<_> = calls.iter().map(ToolCall::for_history).collect();
        messages.push(json!({ "role": "assistant", "content": text, "tool_calls": made }));
        for call in calls {
            let content = make(&call, &tools, audience).await?;
            messages.push(json!({ "role": "tool", "tool_call_id": call.id, "content": content }));
        }
    }
    Err(Stop::new("too_many_turns", format!("the model has not answered in {max_turns} turns")))
}

/// Returns what the model is told.
async fn make(call: &ToolCall, tools: &Tools, audience: &mut impl Audience) -> Result<String, Stop> {
    let ToolCall { id, name, arguments } = call;
    audience.show(Step::Call { call_id: id.clone(), name: name.clone(), arguments: arguments.clone() });
    let Outcome { content, is_error, fields } = match call.parse() {
        Ok(arguments) => tools.call(name, arguments).await?,
        Err(content) => Outcome { content, is_error: true, fields: Value::Null },
    };
    audience.show(Step::Result { call_id: id.clone(), content: content.clone(), is_error });
    if is_error && fields["rule"].as_str().is_some_and(|rule| rule.starts_with("budget.calls")) {
        return Err(Stop::new(
            BUDGET_SPENT,
            format!("the run has used up its calls ({})", fields["rule"].as_str().unwrap_or_default()),
        ));
    }
    let pending = fields["id"].as_str().filter(|_| name == "request_capability" && fields["status"] == PENDING);
    let decision = pending.and_then(|request_id| audience.await_decision(request_id, id));
    Ok(decision.map_or_else(|| content.clone(), |decision| format!("{content}\n{decision}")))
}
