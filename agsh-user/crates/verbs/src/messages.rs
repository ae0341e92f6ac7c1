//! Verbs that exchange messages with other runs and with users' inboxes.

use std::time::Duration;

use agsh_api::proto::{self, InboxMessage, Receipt};
use agsh_api::render;
use agsh_base::text;
use agsh_policy::NO_RULE;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::context::{Call, Context, Entry};
use crate::failure::Failure;
use crate::refusal::Refusal;
use crate::verb::{Effect, Verb, entry};
use crate::wait::capped_wait;

pub(crate) fn entries() -> Vec<Entry> {
    vec![entry::<SendMessage>(), entry::<ReadMessages>()]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SendMessage {
    to: String,
    run_id: Option<String>,
    text: String,
}

#[derive(Serialize, JsonSchema)]
struct Sent {
    id: String,
}

impl Verb for SendMessage {
    const NAME: &str = "send_message";
    const DESCRIPTION: &str = "Send text to the inbox of the user `to` or, with run_id, to that run of theirs.";
    const EFFECT: Effect = Effect::Adds;
    const LOGGED: &[&str] = &["id", "run_id", "to"];
    const ALLOWED_AT_LIMIT: bool = true;
    type Output = Sent;

    fn target(&self, _: &Context) -> String {
        render::party(&self.to, self.run_id.as_deref().unwrap_or_default())
    }

    async fn call(self, call: &Call) -> Result<Sent, Failure> {
        let target = text::clip(&self.target(call));
        let refuse = |rule, why: &str| Refusal::ungrantable("message", "sending", target.clone(), rule, why);
        let evaluator = call.evaluator();
        let listed = &evaluator.sealed().messages_send;
        if !listed.contains(&self.to) {
            let why = format!("the manifest's messages.send lists only: {}.", listed.join(", "));
            let suggestion = Some(format!("messages.send = [{}]", serde_json::json!(text::clip(&self.to))));
            return Err(Refusal { suggestion, ..refuse(NO_RULE, &why) }.into());
        }
        match call.services.mailbox.send(call.record.id, &self.to, &self.run_id.unwrap_or_default(), &self.text).await?
        {
            Ok(receipt) => Ok(Sent { id: receipt.id }),
            Err(why) => Err(refuse("the receiver has not consented", &why).into()),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadMessages {
    wait_seconds: Option<u64>,
    #[serde(default)]
    again: bool,
}

#[derive(Serialize, JsonSchema)]
struct Received {
    messages: Vec<Message>,
    unread: usize,
}

#[derive(Serialize, JsonSchema)]
struct Message {
    from: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    run_id: Option<String>,
    sent: String,
    text: String,
}

impl ReadMessages {
    fn wait(&self) -> Duration {
        capped_wait(self.wait_seconds.unwrap_or(0))
    }
}

impl Verb for ReadMessages {
    const NAME: &str = "read_messages";
    const DESCRIPTION: &str = "Take unread messages, waiting up to wait_seconds. `again` repeats the last ones. \
        No run_id means from a person.";
    const EFFECT: Effect = Effect::Alters;
    const LIST: Option<&str> = Some("messages");
    const ALLOWED_AT_LIMIT: bool = true;
    type Output = Received;

    fn timeout(&self) -> Option<Duration> {
        Some(Call::timeout_for_wait(self.wait()))
    }

    async fn call(self, call: &Call) -> Result<Received, Failure> {
        let (messages, unread) =
            call.services.mailbox.take(call.record.id, self.again, call.wait_budget(self.wait())).await?;
        let shape = |InboxMessage { receipt, text }| {
            let Receipt { from_user, from_run_id, sent_unix_nano, .. } = receipt.unwrap_or_default();
            let run_id = if from_run_id.is_empty() { None } else { Some(from_run_id) };
            Message { from: from_user, run_id, sent: proto::rfc3339(sent_unix_nano, 0), text }
        };
        Ok(Received { messages: messages.into_iter().map(shape).collect(), unread })
    }
}
