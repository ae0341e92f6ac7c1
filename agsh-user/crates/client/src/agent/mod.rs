//! The owned loop, and chat, which shows that loop to a person.
//!
//! The loop runs inside a run as an ordinary MCP client. It has no rights of its own and filters nothing.

mod conversation;
mod failure;
mod finish_reason;
mod model;
mod reply;
mod tools;

use std::collections::HashSet;

use agsh_api::chat_step::{Extra, Step, ToolCall, assistant_message};
use agsh_api::constants::{BUDGET_SPENT, PENDING};
use serde_json::{Value, json};

use crate::agent::conversation::{Conversation, MAX_SHORTENINGS};
use crate::agent::failure::{CONTEXT_FULL, Failure};
use crate::agent::finish_reason::FinishReason;
use crate::agent::model::Model;
use crate::agent::reply::Reply;
use crate::agent::tools::{Outcome, Tools};

/// Ends a loop that has no budget.
pub(crate) const MAX_TURNS: u32 = 200;

const INSTRUCTIONS: &str = "You work on a Linux machine through the tools that you are given. Use them to learn \
    what you need, and do not guess. When the task is done, or cannot be done, answer in plain words and call no tool.";

pub(crate) trait Observer {
    fn show(&mut self, step: Step);

    /// Waits for a person's word on a pending request, if there is a person. Otherwise the model can wait itself.
    fn await_decision(&mut self, _request_id: &str, _call_id: &str) -> Option<String> {
        None
    }
}

/// Carries on a conversation, in OpenAI's form, until the model answers. Returns whether it did.
pub(crate) async fn run_loop(messages: Vec<Value>, max_turns: u32, observer: &mut impl Observer) -> bool {
    let ended = run_turns(messages, max_turns, observer).await;
    let is_answered = ended.is_ok();
    observer.show(ended.unwrap_or_else(|Failure { code, message }| Step::Failed { code, message }));
    is_answered
}

async fn run_turns(messages: Vec<Value>, max_turns: u32, observer: &mut impl Observer) -> Result<Step, Failure> {
    let (model, tools) = (Model::from_env()?, Tools::join().await?);
    let workspace = std::env::var("AGSH_WORKSPACE").unwrap_or_default();
    let system = format!("{INSTRUCTIONS} The workspace is {workspace}. {}", tools.instructions());
    let mut ids: HashSet<String> = messages.iter().filter_map(|it| Some(it["tool_call_id"].as_str()?.into())).collect();
    let (mut conversation, mut tokens) = (Conversation::default(), 0);
    for message in [json!({ "role": "system", "content": system })].into_iter().chain(messages) {
        conversation.push(message);
    }
    for _ in 0..max_turns {
        let Reply { text, mut calls, extra, finish_reason, .. } =
            next_reply(&model, &tools, &mut conversation, &mut tokens, observer).await?;
        for call in &mut calls {
            // Some servers give no ids, and some the same ones each time.
            let mut spare = (ids.len()..).map(|number| format!("call_{number}"));
            while call.id.is_empty() || !ids.insert(call.id.clone()) {
                call.id = spare.next().unwrap_or_default();
            }
            observer.show(Step::Proposed { call: call.clone() });
        }
        conversation.push(assistant_message(&text, &calls, &extra));
        observer.show(Step::Replied { extra });
        if calls.is_empty() {
            return Ok(Step::Answer { text, tokens });
        }
        for call in calls {
            let content = call_tool(&call, &finish_reason, &tools, observer).await?;
            conversation.push(json!({ "role": "tool", "tool_call_id": call.id, "content": content }));
        }
    }
    Err(Failure::new("too_many_turns", format!("the model has not answered in {max_turns} turns")))
}

/// Asks the model, with less of the conversation each time that it does not fit. What that costs is added to `tokens`.
async fn next_reply(
    model: &Model,
    tools: &Tools,
    conversation: &mut Conversation,
    tokens: &mut u64,
    observer: &mut impl Observer,
) -> Result<Reply, Failure> {
    // A grant can change the list.
    let tool_list = tools.list().await?;
    let mut shortenings = 0;
    loop {
        let messages = conversation.messages();
        let response = tokio::select! {
            response = model.complete(&messages, &tool_list, |delta| observer.show(Step::Text { delta })) => response,
            failure = tools.until_broker_is_silent() => Err(failure),
        };
        let (failure, extra) = match response {
            Ok(reply) => {
                *tokens = tokens.saturating_add(reply.usage.total);
                let Err(failure) = reply.check() else { return Ok(reply) };
                (failure, reply.extra)
            }
            Err(failure) => (failure, Extra::new()),
        };
        if failure.code != CONTEXT_FULL {
            // A chat's client keeps what text there was, and the person may ask for the rest.
            observer.show(Step::Replied { extra });
            return Err(failure);
        }
        shortenings += 1;
        let Some(message) = conversation.shorten().filter(|_| shortenings <= MAX_SHORTENINGS) else {
            let advice = "give a shorter task or fewer verbs, or use a model with a larger context";
            let message = format!(
                "the task does not fit the model's context, and nothing more can be left out; {advice} ({})",
                failure.message
            );
            return Err(Failure { message, ..failure });
        };
        observer.show(Step::Shortened { message });
    }
}

/// Returns what the model is told. `ending` is that of the reply that has the call.
async fn call_tool(
    call: &ToolCall,
    finish_reason: &FinishReason,
    tools: &Tools,
    observer: &mut impl Observer,
) -> Result<String, Failure> {
    const CUT: &str =
        "Nothing was called, because your reply was cut off at the limit on its length. Call again, with less.";
    let ToolCall { id, name, arguments, .. } = call;
    observer.show(Step::Call { call_id: id.clone(), name: name.clone(), arguments: arguments.clone() });
    let parsed = if *finish_reason == FinishReason::Length { Err(CUT.into()) } else { call.parse() };
    let Outcome { content, is_error, fields } = match parsed {
        Ok(arguments) => tools.call(name, arguments).await?,
        Err(content) => Outcome { content, is_error: true, fields: Value::Null },
    };
    observer.show(Step::Result { call_id: id.clone(), content: content.clone(), is_error });
    if is_error && fields["rule"].as_str().is_some_and(|rule| rule.starts_with("budget.calls")) {
        return Err(Failure::new(
            BUDGET_SPENT,
            format!("the run has used up its calls ({})", fields["rule"].as_str().unwrap_or_default()),
        ));
    }
    let pending = fields["id"].as_str().filter(|_| name == "request_capability" && fields["status"] == PENDING);
    let decision = pending.and_then(|request_id| observer.await_decision(request_id, id));
    Ok(decision.map_or_else(|| content.clone(), |decision| format!("{content}\n{decision}")))
}
