//! The subset of OTLP's messages, and of gRPC's error details, that a log exporter needs.

use std::time::Duration;

use agsh_api::device::DEVICE;
use agsh_api::proto::Event;
use agsh_sys::container::CONTAINER;
use prost::Message as _;
use serde_json::Value;

#[derive(prost::Message)]
struct ExportRequest {
    #[prost(message, required, tag = "1")]
    resource_logs: ResourceLogs,
}

#[derive(Clone, PartialEq, prost::Message)]
struct ResourceLogs {
    #[prost(message, required, tag = "1")]
    resource: Resource,
    #[prost(message, required, tag = "2")]
    scope_logs: ScopeLogs,
}

#[derive(Clone, PartialEq, prost::Message)]
struct ScopeLogs {
    #[prost(message, required, tag = "1")]
    scope: Scope,
    /// Each item is an encoded [`LogRecord`]. Records are encoded early, so that batches can be limited by size.
    #[prost(bytes = "vec", repeated, tag = "2")]
    log_records: Vec<Vec<u8>>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Scope {
    #[prost(string, tag = "1")]
    name: String,
}

#[derive(prost::Message)]
struct LogRecord {
    #[prost(fixed64, tag = "1")]
    time_unix_nano: u64,
    #[prost(int32, tag = "2")]
    severity_number: i32,
    #[prost(string, tag = "3")]
    severity_text: String,
    #[prost(message, required, tag = "5")]
    body: Text,
    #[prost(message, repeated, tag = "6")]
    attributes: Vec<Pair>,
    #[prost(fixed64, tag = "11")]
    observed_time_unix_nano: u64,
    #[prost(string, tag = "12")]
    event_name: String,
}

/// An `AnyValue` that is a string.
#[derive(Clone, PartialEq, prost::Message)]
struct Text {
    #[prost(string, required, tag = "1")]
    value: String,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Resource {
    #[prost(message, repeated, tag = "1")]
    attributes: Vec<Pair>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Pair {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(message, required, tag = "2")]
    value: Text,
}

#[derive(prost::Message)]
pub(crate) struct ExportResponse {
    #[prost(message, required, tag = "1")]
    pub partial_success: PartialSuccess,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct PartialSuccess {
    #[prost(uint64, tag = "1")]
    pub rejected_log_records: u64,
    #[prost(string, tag = "2")]
    pub error_message: String,
}

/// `google.rpc.Status`
#[derive(prost::Message)]
struct Status {
    #[prost(message, repeated, tag = "3")]
    details: Vec<Detail>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Detail {
    #[prost(string, tag = "1")]
    type_url: String,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
}

#[derive(prost::Message)]
struct RetryInfo {
    #[prost(message, required, tag = "1")]
    retry_delay: Delay,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Delay {
    #[prost(int64, tag = "1")]
    seconds: i64,
    #[prost(int32, tag = "2")]
    nanos: i32,
}

fn pairs(pairs: &[(&str, &str)]) -> Vec<Pair> {
    pairs.iter().map(|&(key, value)| Pair { key: key.into(), value: Text { value: value.into() } }).collect()
}

/// Encodes an event as a log record. The body is JSON text and not a map, because some pipelines keep a map in OTLP's
/// own verbose encoding.
pub(crate) fn record(event: &Event, ocsf: &Value) -> Vec<u8> {
    let time_unix_nano = event.time_unix_nano.try_into().unwrap_or(0);
    LogRecord {
        time_unix_nano,
        observed_time_unix_nano: time_unix_nano,
        // INFO, INFO2, WARN and ERROR.
        severity_number: match ocsf["severity_id"].as_u64() {
            Some(1) => 9,
            Some(2) => 10,
            Some(3) => 13,
            _ => 17,
        },
        severity_text: ocsf["severity"].as_str().unwrap_or_default().into(),
        body: Text { value: ocsf.to_string() },
        attributes: pairs(&[("log.record.uid", &event.hash)]),
        event_name: format!("agsh.{}", event.kind.as_ref().map_or("unknown", |kind| kind.name())),
    }
    .encode_to_vec()
}

pub(crate) fn request(records: &[Vec<u8>]) -> Vec<u8> {
    let version = ("service.version", env!("CARGO_PKG_VERSION"));
    let mut attributes =
        pairs(&[("service.name", "agsh"), version, ("host.name", &DEVICE.hostname), ("host.id", &DEVICE.uid)]);
    if let Some(container) = &*CONTAINER {
        attributes.extend(pairs(&[("container.name", &container.name)]));
        attributes.extend(pairs(&[("container.id", &container.id)]).into_iter().filter(|_| !container.id.is_empty()));
    }
    let scope_logs = ScopeLogs { scope: Scope { name: "agsh".into() }, log_records: records.into() };
    ExportRequest { resource_logs: ResourceLogs { resource: Resource { attributes }, scope_logs } }.encode_to_vec()
}

/// Returns the delay in the `RetryInfo` of an error's details, if there is one.
pub(crate) fn retry_delay(details: &[u8]) -> Option<Duration> {
    let details = Status::decode(details).ok()?.details;
    let detail = details.iter().find(|detail| detail.type_url.ends_with("/google.rpc.RetryInfo"))?;
    let Delay { seconds, nanos } = RetryInfo::decode(detail.value.as_slice()).ok()?.retry_delay;
    Some(Duration::new(seconds.try_into().unwrap_or(0), nanos.try_into().unwrap_or(0)))
}
