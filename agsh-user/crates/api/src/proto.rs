//! The messages and services generated from `proto/agsh/v1/agsh.proto`.

pub use generated::*;

#[expect(clippy::pedantic, clippy::allow_attributes_without_reason, reason = "generated code")]
mod generated {
    use super::serialize_time;

    tonic::include_proto!("agsh.v1");
}

/// The schema as an encoded `FileDescriptorSet`, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The `rule` that is logged for a request that the proxy forwards as a plain connection. Such a request has no
/// `http_response` event.
pub const PLAIN_CONNECTION: &str = "net.connect or the run's own socket";

/// Generates the names of the event kinds from one list. The `match` fails to compile when the schema gains a kind.
macro_rules! kinds {
    ($($variant:ident => $name:literal,)*) => {
        impl event::Kind {
            /// The name of every kind.
            pub const NAMES: &[&str] = &[$($name),*];

            /// The name of this kind's field in the schema.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => $name,)*
                }
            }
        }
    };
}

kinds! {
    ServiceStarted => "service_started",
    RunStarted => "run_started",
    RunEnded => "run_ended",
    CallStarted => "call_started",
    CallEnded => "call_ended",
    KernelAllowed => "kernel_allowed",
    KernelDenied => "kernel_denied",
    LimitHit => "limit_hit",
    EventsLost => "events_lost",
    NameLookup => "name_lookup",
    HttpRequest => "http_request",
    HttpResponse => "http_response",
    SecretChanged => "secret_changed",
    RequestChanged => "request_changed",
    ModelCall => "model_call",
    TriggerChanged => "trigger_changed",
    TriggerFired => "trigger_fired",
    ChatChanged => "chat_changed",
    HooksUnreliable => "hooks_unreliable",
    ServiceStopped => "service_stopped",
    PolicyChanged => "policy_changed",
    RunRefused => "run_refused",
    FloorTightened => "floor_tightened",
    ExecOutside => "exec_outside",

    IdentityAdded => "identity_added",
    IdentityRemoved => "identity_removed",
    TokenIssued => "token_issued",
    TokenRevoked => "token_revoked",
    TokenRefused => "token_refused",
    LoggedIn => "logged_in",
    LoggedOut => "logged_out",
    RunPaused => "run_paused",
    RunResumed => "run_resumed",
    RunKilled => "run_killed",
    MessageSent => "message_sent",
    MessageRead => "message_read",
    InboxChanged => "inbox_changed",
    SwitchThrown => "switch_thrown",
    ServerChanged => "server_changed",

    LogPruned => "log_pruned",
    ExportRejected => "export_rejected",
    UncleanStop => "unclean_stop",
    DiskLow => "disk_low",
    EventsMissed => "events_missed",
    HeadSigned => "head_signed",
}

impl CallEnded {
    /// Whether the call was charged to its run's budget. Only a call that was itself refused is free, so a pipeline
    /// that fails with a step's refusal is charged.
    pub fn was_charged(&self) -> bool {
        !self.denial.as_ref().is_some_and(|denial| denial.operation == "call" && denial.target == self.verb)
    }
}

impl ModelCall {
    /// Returns the tokens that were charged to the budget for this call.
    pub fn tokens(&self) -> u64 {
        self.input_tokens.saturating_add(self.output_tokens)
    }

    /// Whether the call used any of its run's budget. Such a call must reach the log even on a full disk, because a
    /// restarted broker rebuilds the budget from the log.
    pub fn was_charged(&self) -> bool {
        self.tokens() > 0
    }
}

/// Formats a timestamp as RFC 3339 in UTC, with a fixed number of `decimals` so that it sorts as text.
pub fn rfc3339(unix_nano: i64, decimals: usize) -> String {
    // This cannot fail, because `Timestamp` covers a far wider range than 64 bits of nanoseconds.
    let time = jiff::Timestamp::from_nanosecond(unix_nano.into()).unwrap_or_default();
    format!("{time:.decimals$}")
}

/// Serializes a timestamp as RFC 3339, or as null if it is 0, which the schema uses for "not set".
#[expect(clippy::trivially_copy_pass_by_ref, reason = "serde passes a reference")]
fn serialize_time<S: serde::Serializer>(unix_nano: &i64, serializer: S) -> Result<S::Ok, S::Error> {
    serde::Serialize::serialize(&(*unix_nano != 0).then(|| rfc3339(*unix_nano, 9)), serializer)
}

impl CapabilityRequest {
    /// Says when the grant ends, or nothing if there is none.
    pub fn until(&self) -> String {
        match self.until_unix_nano {
            0 => String::new(),
            crate::constants::END_OF_RUN => "the run ends".into(),
            nanos => rfc3339(nanos, 0),
        }
    }
}

impl SwitchThrown {
    /// Says what threw the switch, to follow the word "since".
    pub fn cause(&self) -> String {
        let deed = match self.operation.as_str() {
            "read" => "read",
            "connect" => "connected to",
            "http" => "sent",
            "call" => "called",
            _ => return "its switch was thrown".into(),
        };
        format!("run {} {deed} {}", self.by_run_id, self.target)
    }
}
