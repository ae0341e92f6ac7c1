//! Verbs that request additional rights, and that answer a child's requests.

use std::time::Duration;

use agsh_api::proto::CapabilityRequest;
use agsh_api::verb_spec::Object;
use agsh_base::text;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::answer::Hint;
use crate::children::{SpawnAgent, WaitAgent};
use crate::context::{Call, ChangeLabel, Context, Entry};
use crate::failure::Failure;
use crate::json::is_default;
use crate::verb::{Effect, Verb, entry};
use crate::wait::capped_wait;

pub(crate) fn entries() -> Vec<Entry> {
    vec![
        entry::<RequestCapability>(),
        entry::<GetRequest>(),
        entry::<SpawnAgent>(),
        entry::<WaitAgent>(),
        entry::<GrantChild>(),
    ]
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct RequestStatus {
    id: String,
    status: String,
    #[serde(skip_serializing_if = "is_default")]
    until: String,
    #[serde(skip_serializing_if = "is_default")]
    note: String,
}

impl From<CapabilityRequest> for RequestStatus {
    fn from(request: CapabilityRequest) -> Self {
        let until = request.until();
        let CapabilityRequest { id, status, note, .. } = request;
        Self { id, status, until, note }
    }
}

impl RequestStatus {
    fn suggest(&self) -> Vec<Hint> {
        if self.status != "pending" {
            return Vec::new();
        }
        let args = json!({ "id": self.id, "wait_seconds": 60 });
        vec![Hint { tool: GetRequest::NAME, args, why: "wait for a decision" }]
    }
}

const LOGGED: &[&str] = &["id", "status", "until"];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RequestCapability {
    manifest: Object,
    reason: String,
    #[serde(default)]
    command: Vec<String>,
}

impl Verb for RequestCapability {
    const NAME: &str = "request_capability";
    const DESCRIPTION: &str =
        "Ask a person for more rights, as a refusal's `request` shows, perhaps for one `command`. Returns at once.";
    const EFFECT: Effect = Effect::Ensures;
    const LOGGED: &[&str] = LOGGED;
    const ALLOWED_AT_LIMIT: bool = true;
    type Output = RequestStatus;

    fn describe_change(&self, _: &Context) -> Option<ChangeLabel> {
        // A run that cannot write yet is recorded from here on.
        self.manifest.contains_key("fs").then(ChangeLabel::default)
    }

    async fn call(self, call: &Call) -> Result<RequestStatus, Failure> {
        call.services
            .authority
            .ask(call.record.id, self.manifest, self.command, self.reason)
            .await
            .map(RequestStatus::from)
    }

    fn suggest(status: &RequestStatus, _: &str) -> Vec<Hint> {
        status.suggest()
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct GetRequest {
    id: String,
    #[serde(default)]
    wait_seconds: u32,
}

impl Verb for GetRequest {
    const NAME: &str = "get_request";
    const DESCRIPTION: &str = "Give a request's status, waiting while it is pending.";
    const EFFECT: Effect = Effect::Reads;
    const LOGGED: &[&str] = LOGGED;
    const ALLOWED_AT_LIMIT: bool = true;
    type Output = RequestStatus;

    fn timeout(&self) -> Option<Duration> {
        Some(Call::timeout_for_wait(capped_wait(self.wait_seconds.into())))
    }

    async fn call(self, call: &Call) -> Result<RequestStatus, Failure> {
        let unknown = || Failure::Error(format!("this run has no request {}", text::clip(&self.id)));
        let mut requests = call.services.authority.requests(call.record.id).ok_or_else(unknown)?;
        let is_decided = |all: &Vec<CapabilityRequest>| {
            all.iter().all(|request| request.id != self.id || request.status != "pending")
        };
        let wait = call.wait_budget(capped_wait(self.wait_seconds.into()));
        let _ = tokio::time::timeout(wait, requests.wait_for(is_decided)).await;
        let request = requests.borrow().iter().find(|request| request.id == self.id).cloned();
        request.map(RequestStatus::from).ok_or_else(unknown)
    }

    fn suggest(status: &RequestStatus, _: &str) -> Vec<Hint> {
        status.suggest()
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct GrantChild {
    id: String,
    #[serde(default)]
    seconds: u64,
    #[serde(default)]
    refuse: bool,
    #[serde(default)]
    note: String,
}

impl Verb for GrantChild {
    const NAME: &str = "grant_child";
    const DESCRIPTION: &str = "Answer a child's request, from rights that this run holds.";
    const EFFECT: Effect = Effect::Adds;
    const LOGGED: &[&str] = LOGGED;
    type Output = RequestStatus;

    fn target(&self, _: &Context) -> String {
        self.id.clone()
    }

    async fn call(self, call: &Call) -> Result<RequestStatus, Failure> {
        let Self { id, seconds, refuse, note } = self;
        let seconds = if refuse { None } else { Some(seconds) };
        call.services.authority.answer(call.record.id, id, seconds, note).await.map(RequestStatus::from)
    }
}
