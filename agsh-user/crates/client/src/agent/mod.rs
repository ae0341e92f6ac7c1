//! agsh's built-in agent loop, which `agsh agent` and chat use.
//!
//! The loop runs inside a run, as an ordinary MCP client. It has no privileges of its own and enforces no policy.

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

/// The default limit on turns, so that a run without a budget still ends.
pub(crate) const MAX_TURNS: u32 = 200;

const INSTRUCTIONS: &str = "You work on a Linux machine through the tools that you are given. Use them to learn \
    what you need, and do not guess. When the task is done, or cannot be done, answer in plain words and call no tool.";

/// Receives the steps of the loop, to display or forward them.
pub(crate) trait Observer {
    fn show(&mut self, step: Step);

    /// Waits for a person to decide on a pending capability request, and returns the decision. Returns `None` if no
    /// person is attached, in which case the model can wait by itself.
    fn await_decision(&mut self, _request_id: &str, _call_id: &str) -> Option<String> {
        None
    }
}

/// Continues a conversation, given as messages in OpenAI's format, until the model gives a final answer. Returns
/// whether it did.
pub(crate) async fn run_loop(messages: Vec<Value>, max_turns: u32, observer: &mut impl Observer) -> bool {
    let ended = run_turns(messages, max_turns, observer).await;
    let is_answered = ended.is_ok();
    observer.show(ended.unwrap_or_else(|Failure { code, message }| Step::Failed { code, message }));
    is_answered
}

async fn run_turns(messages: Vec<Value>, max_turns: u32, observer: &mut impl Observer) -> Result<Step, Failure> {
    let model = Model::from_env()?;
    let tools = Tools::join().await?;
    let workspace = std::env::var("AGSH_WORKSPACE").unwrap_or_default();
    let system = format!("{INSTRUCTIONS} The workspace is {workspace}. {}", tools.instructions());
    let mut ids: HashSet<String> = messages.iter().filter_map(|it| Some(it["tool_call_id"].as_str()?.into())).collect();
    let mut conversation = Conversation::default();
    let mut tokens = 0;
    for message in [json!({ "role": "system", "content": system })].into_iter().chain(messages) {
        conversation.push(message);
    }
    for _ in 0..max_turns {
        let Reply { text, mut calls, extra, finish_reason, .. } =
            next_reply(&model, &tools, &mut conversation, &mut tokens, observer).await?;
        for call in &mut calls {
            // Make each call's id unique. Some servers send no ids, and some reuse the same ids in every turn.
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

/// Requests the model's next reply. While the conversation does not fit the context, shortens it and retries. The
/// tokens of every attempt are added to `tokens`.
async fn next_reply(
    model: &Model,
    tools: &Tools,
    conversation: &mut Conversation,
    tokens: &mut u64,
    observer: &mut impl Observer,
) -> Result<Reply, Failure> {
    // List the tools again for each turn, because a grant can change them.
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
            // End the reply even though it failed. A chat client keeps the partial text, and the user can ask for the
            // rest.
            observer.show(Step::Replied { extra });
            return Err(failure);
        }
        shortenings += 1;
        let shortened = if shortenings <= MAX_SHORTENINGS { conversation.shorten() } else { None };
        let Some(message) = shortened else {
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

/// Makes one tool call, and returns the result for the model. `finish_reason` is that of the reply that contains the
/// call.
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
    if is_error
        && let Some(rule) = fields["rule"].as_str()
        && rule.starts_with("budget.calls")
    {
        return Err(Failure::new(BUDGET_SPENT, format!("the run has used up its calls ({rule})")));
    }
    if name == "request_capability"
        && fields["status"] == PENDING
        && let Some(request_id) = fields["id"].as_str()
        && let Some(decision) = observer.await_decision(request_id, id)
    {
        return Ok(format!("{content}\n{decision}"));
    }
    Ok(content)
}
