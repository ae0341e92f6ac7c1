//! Translates between chat turns and the AG-UI protocol: parses its input, and encodes its events.

use agsh_api::chat_step::{Extra, MAX_CALLS, Step, ToolCall, assistant_message};
use agsh_api::proto::{self, CapabilityRequest};
use agsh_base::text;
use agsh_sys::wire::count;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::chat::turn::{Turn, TurnEvent};

const MAX_MESSAGES: usize = 4096;
/// The limit on JSON values in all of a request's `encryptedValue`s together. Keys, arrays and objects count too.
const MAX_EXTRA_VALUES: usize = 1 << 16;
/// The prefix that marks an `encryptedValue` as agsh's, and gives its format version. AG-UI clients store that field
/// and return it unchanged, so it can carry a model provider's [`Extra`] data between turns.
const EXTRA_PREFIX: &str = "agsh-1:";
/// The `encryptedValue` that marks a reply as abandoned. Such a reply is not sent to the model again.
const ABANDONED: &str = "agsh-abandoned";
const DAMAGED: &str = "an `encryptedValue` is damaged; send it back as it came";

/// AG-UI's `RunAgentInput`, or just a `message`. Fields that the agent loop does not use, such as `tools` and `state`,
/// are ignored.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Input {
    thread_id: Option<String>,
    run_id: Option<String>,
    messages: Vec<Message>,
    message: Option<String>,
    resume: Option<Vec<Resume>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Message {
    role: Role,
    content: Option<Box<serde_json::value::RawValue>>,
    tool_calls: Option<Vec<InputToolCall>>,
    tool_call_id: Option<String>,
    encrypted_value: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Role {
    Developer,
    System,
    User,
    Assistant,
    Tool,
    Activity,
    Reasoning,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct InputToolCall {
    id: String,
    function: Function,
    encrypted_value: Option<String>,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    arguments: String,
}

#[derive(Deserialize)]
struct Part {
    text: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Resume {
    interrupt_id: String,
    status: Status,
    payload: Option<Decision>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Resolved,
    Cancelled,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Decision {
    approved: Option<bool>,
    seconds: u64,
}

/// Encodes `extra` as an `encryptedValue`. Returns `None` if it is empty.
pub(crate) fn encode(extra: &Extra) -> Option<String> {
    if extra.is_empty() { None } else { Some(format!("{EXTRA_PREFIX}{}", Value::from(extra.clone()))) }
}

/// Decodes an `encryptedValue`. A value from another AG-UI server is ignored.
fn decode(value: Option<&str>) -> Result<Extra, String> {
    let Some(json) = value.and_then(|value| value.strip_prefix(EXTRA_PREFIX)) else { return Ok(Extra::new()) };
    serde_json::from_str(json).map_err(|_| DAMAGED.into())
}

/// Checks that the `encryptedValue`s are valid JSON within [`MAX_EXTRA_VALUES`], without allocating the values.
fn check_extras(messages: &[Message]) -> Result<(), String> {
    let of_calls = messages.iter().flat_map(|message| message.tool_calls.iter().flatten());
    let values = messages.iter().map(|it| &it.encrypted_value).chain(of_calls.map(|it| &it.encrypted_value));
    let extras: Vec<_> = values.flatten().filter_map(|value| value.strip_prefix(EXTRA_PREFIX)).collect();
    let list = format!("[{}]", extras.join(","));
    count::at_most(MAX_EXTRA_VALUES, &mut serde_json::Deserializer::from_str(&list)).map_err(|why| {
        if why.is_data() {
            format!("the `encryptedValue`s are over the limit of {MAX_EXTRA_VALUES} values")
        } else {
            DAMAGED.into()
        }
    })?;
    // Check each value separately too, because one such as `1]` would end the counted list early.
    let is_valid_json = |json: &&str| serde_json::from_str::<serde::de::IgnoredAny>(json).is_ok();
    if extras.iter().all(is_valid_json) { Ok(()) } else { Err(DAMAGED.into()) }
}

fn encrypted_value_event(subtype: &str, id: &str, value: &str) -> Value {
    json!({ "type": "REASONING_ENCRYPTED_VALUE", "subtype": subtype, "entityId": id, "encryptedValue": value })
}

impl Message {
    fn text(&self) -> Result<String, String> {
        let Some(raw) = &self.content else { return Ok(String::new()) };
        if let Ok(text) = serde_json::from_str(raw.get()) {
            return Ok(text);
        }
        // The parser's error could quote the user's message, so it is left out.
        let parts: Vec<Part> = serde_json::from_str(raw.get()).map_err(|_| "a message can hold only text")?;
        Ok(parts.into_iter().map(|part| part.text).collect())
    }
}

impl Input {
    /// Creates the event encoder for this turn. `id_prefix` must be unique. It also serves as the thread id and the
    /// AG-UI run id if the client gave none.
    pub(crate) fn encoder(&self, id_prefix: String) -> EventEncoder {
        let thread_id = self.thread_id.clone().unwrap_or_else(|| id_prefix.clone());
        let run_id = self.run_id.clone().unwrap_or_else(|| id_prefix.clone());
        EventEncoder { thread_id, run_id, id_prefix, count: 0, reply: None, is_streaming_text: false, run: Value::Null }
    }

    pub(crate) fn into_turn(self) -> Result<Turn, String> {
        let mut resumed = self.resume.unwrap_or_default();
        if let Some(Resume { interrupt_id, status, payload }) = resumed.pop() {
            let Decision { approved, seconds } = match status {
                Status::Resolved => payload.unwrap_or_default(),
                Status::Cancelled => Decision { approved: Some(false), seconds: 0 },
            };
            if !resumed.is_empty() {
                return Err("a turn has one interrupt, so resume just that".into());
            }
            return Ok(Turn::Resume { request_id: interrupt_id, approved, seconds });
        }
        if self.messages.len() > MAX_MESSAGES {
            return Err(format!("a conversation may have {MAX_MESSAGES} messages"));
        }
        check_extras(&self.messages)?;
        let mut messages = Vec::new();
        for (index, message) in self.messages.iter().enumerate() {
            match message.role {
                // Tool results are added after their calls, by `with_results`. Activity and reasoning are not sent to
                // the model.
                Role::Tool | Role::Activity | Role::Reasoning => {}
                Role::Developer | Role::System => {
                    messages.push(json!({ "role": "system", "content": message.text()? }));
                }
                Role::User => messages.push(json!({ "role": "user", "content": message.text()? })),
                Role::Assistant if message.encrypted_value.as_deref() == Some(ABANDONED) => {}
                Role::Assistant => messages.extend(with_results(message, &self.messages[index..])?),
            }
        }
        if let Some(text) = self.message {
            messages.push(json!({ "role": "user", "content": text }));
        }
        let is_user_text =
            |it: &Value| it["role"] == "user" && it["content"].as_str().is_some_and(|text| !text.trim().is_empty());
        if !messages.iter().any(is_user_text) {
            return Err("send a `message`, or `messages` with one of the user's".into());
        }
        Ok(Turn::New(messages))
    }
}

/// Converts an assistant message, followed by a result for each of its tool calls. A call from an interrupted turn may
/// have no result and gets a placeholder, because model providers reject a call without one.
fn with_results(message: &Message, later: &[Message]) -> Result<Vec<Value>, String> {
    let mut messages = Vec::<Value>::new();
    let calls = message.tool_calls.as_deref().unwrap_or_default();
    if calls.len() > MAX_CALLS {
        return Err(format!("a message may have {MAX_CALLS} calls"));
    }
    let mut tool_calls = Vec::new();
    for InputToolCall { id, function: Function { name, arguments }, encrypted_value } in calls {
        let extra = decode(encrypted_value.as_deref())?;
        tool_calls.push(ToolCall { id: id.clone(), name: name.clone(), arguments: arguments.clone(), extra });
        let mut results = later.iter().skip(1).take_while(|it| it.role != Role::User && it.role != Role::Assistant);
        // If two calls share an id, only the first gets the result.
        let is_duplicate = messages.iter().any(|it| it["tool_call_id"] == **id);
        let content = match results.find(|it| it.tool_call_id.as_ref() == Some(id)) {
            Some(result) if !is_duplicate => result.text()?,
            _ => "The call has no result.".into(),
        };
        messages.push(json!({ "role": "tool", "tool_call_id": id, "content": content }));
    }
    messages.insert(0, assistant_message(&message.text()?, &tool_calls, &decode(message.encrypted_value.as_deref())?));
    Ok(messages)
}

/// Builds the AG-UI interrupt that asks the user to approve `request`. The broker wrote the description of the rights,
/// and the agent wrote the reason.
pub(crate) fn interrupt(request: &CapabilityRequest, call_id: &str, expires_unix_nano: i64) -> Value {
    let properties = json!({ "approved": { "type": "boolean" }, "seconds": { "type": "integer", "minimum": 1 } });
    let message = format!("The agent asks for {}. Its reason: {}", request.rights.join("; "), request.reason);
    json!({
        "id": request.id,
        "reason": "approval",
        "message": text::printable(&message),
        "toolCallId": call_id,
        "responseSchema": { "type": "object", "properties": properties },
        "expiresAt": proto::rfc3339(expires_unix_nano, 0),
        "metadata": { "request": request },
    })
}

/// Encodes the events of one turn as AG-UI events.
pub(crate) struct EventEncoder {
    thread_id: String,
    run_id: String,
    /// Each message id is this prefix followed by a counter.
    id_prefix: String,
    count: u64,
    /// The message id of the model's current reply, which covers its text and all its tool calls.
    reply: Option<String>,
    /// Whether `TEXT_MESSAGE_START` has been sent without its `TEXT_MESSAGE_END`.
    is_streaming_text: bool,
    /// The id of the agsh run, as opposed to AG-UI's `run_id`.
    run: Value,
}

impl EventEncoder {
    pub(crate) fn start(&self) -> Value {
        json!({ "type": "RUN_STARTED", "threadId": self.thread_id, "runId": self.run_id })
    }

    fn new_id(&mut self) -> String {
        self.count += 1;
        format!("{}-{}", self.id_prefix, self.count)
    }

    fn reply_id(&mut self) -> String {
        let id = self.reply.take().unwrap_or_else(|| self.new_id());
        self.reply.insert(id).clone()
    }

    fn finished(&self, mut result: Value, outcome: &Value) -> Value {
        result["run_id"] = self.run.clone();
        json!({
            "type": "RUN_FINISHED", "threadId": self.thread_id, "runId": self.run_id,
            "result": result, "outcome": outcome,
        })
    }

    pub(crate) fn events(&mut self, event: TurnEvent) -> Vec<Value> {
        let is_text = matches!(event, TurnEvent::Step(Step::Text { .. }));
        let mut events = Vec::new();
        if is_text && !self.is_streaming_text {
            events.push(json!({ "type": "TEXT_MESSAGE_START", "messageId": self.reply_id(), "role": "assistant" }));
        } else if !is_text && self.is_streaming_text {
            events.push(json!({ "type": "TEXT_MESSAGE_END", "messageId": self.reply }));
        }
        self.is_streaming_text = is_text;
        match event {
            TurnEvent::Started(run) => {
                self.run = run.to_string().into();
                events.push(json!({ "type": "CUSTOM", "name": "agsh.run", "value": { "run_id": self.run } }));
            }
            TurnEvent::Step(Step::Text { delta }) => {
                events.push(json!({ "type": "TEXT_MESSAGE_CONTENT", "messageId": self.reply, "delta": delta }));
            }
            TurnEvent::Step(Step::Proposed { call: ToolCall { id, name, arguments, extra } }) => {
                events.push(json!({
                    "type": "TOOL_CALL_START", "toolCallId": id, "toolCallName": name,
                    "parentMessageId": self.reply_id(),
                }));
                let arguments = if arguments.is_empty() { "{}".into() } else { arguments };
                events.push(json!({ "type": "TOOL_CALL_ARGS", "toolCallId": id, "delta": arguments }));
                events.push(json!({ "type": "TOOL_CALL_END", "toolCallId": id }));
                if let Some(value) = encode(&extra) {
                    events.push(encrypted_value_event("tool-call", &id, &value));
                }
            }
            TurnEvent::Step(Step::Replied { extra }) => {
                if let (Some(id), Some(value)) = (self.reply.take(), encode(&extra)) {
                    events.push(encrypted_value_event("message", &id, &value));
                }
            }
            TurnEvent::Step(Step::Shortened { message }) => {
                if let Some(id) = self.reply.take() {
                    events.push(encrypted_value_event("message", &id, ABANDONED));
                }
                events.push(json!({ "type": "CUSTOM", "name": "agsh.shortened", "value": { "message": message } }));
            }
            TurnEvent::Step(Step::Result { call_id, content, is_error }) => events.push(json!({
                "type": "TOOL_CALL_RESULT", "messageId": self.new_id(), "toolCallId": call_id, "role": "tool",
                "content": content, "metadata": { "is_error": is_error },
            })),
            TurnEvent::Step(Step::Answer { text, tokens }) => {
                events.push(self.finished(json!({ "answer": text, "tokens": tokens }), &json!({ "type": "success" })));
            }
            TurnEvent::Step(Step::Failed { code, message }) => {
                events.push(json!({ "type": "RUN_ERROR", "code": code, "message": message }));
            }
            TurnEvent::Step(Step::Call { .. } | Step::Asked { .. }) => {}
            TurnEvent::Interrupt { request, call_id, expires_unix_nano } => {
                let outcome =
                    json!({ "type": "interrupt", "interrupts": [interrupt(&request, &call_id, expires_unix_nano)] });
                events.push(self.finished(json!({}), &outcome));
            }
        }
        events
    }
}
