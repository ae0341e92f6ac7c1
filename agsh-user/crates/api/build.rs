//! Generates the gRPC code from the schema.

use std::error::Error;
use std::path::{Path, PathBuf};

use prost::Message as _;

const SCHEMA_DIRECTORY: &str = "../../proto";

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    generate_grpc(&out)
}

fn generate_grpc(out: &Path) -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SCHEMA_DIRECTORY}");
    let descriptors = protox::compile(["agsh/v1/agsh.proto"], [SCHEMA_DIRECTORY])?;
    std::fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    // The JSON that the command line prints is these same messages, with the kind's fields lifted to the top.
    let time = |name| format!(r#"#[serde(rename = "{name}", serialize_with = "serialize_time")]"#);
    tonic_prost_build::configure()
        .btree_map(".")
        .boxed("TriggerChanged.trigger")
        .boxed("exec")
        .boxed("would_deny")
        .boxed("KernelAllowed.summary")
        .type_attribute(".", "#[derive(serde::Serialize)]")
        .type_attribute("agsh.v1.Secret", "#[derive(serde::Deserialize)] #[serde(default)]")
        .enum_attribute("Event.kind", r#"#[serde(tag = "kind", rename_all = "snake_case")]"#)
        .field_attribute("Event.kind", "#[serde(flatten)]")
        .field_attribute("Event.time_unix_nano", time("time"))
        .field_attribute("ExporterStatus.advanced_unix_nano", time("advanced"))
        .field_attribute("VerifyResponse.signed_since_unix_nano", time("signed_since"))
        .field_attribute("HeadSigned.signed_unix_nano", time("signed"))
        .field_attribute("Event.rule_id", r#"#[serde(skip_serializing_if = "String::is_empty")]"#)
        .field_attribute("Event.container", r#"#[serde(skip_serializing_if = "Option::is_none")]"#)
        .field_attribute("exec", r#"#[serde(skip_serializing_if = "Option::is_none")]"#)
        .field_attribute("would_deny", r#"#[serde(skip_serializing_if = "Option::is_none")]"#)
        .field_attribute("KernelAllowed.summary", r#"#[serde(skip_serializing_if = "Option::is_none")]"#)
        .field_attribute("ChangeSummary.paths", "#[serde(skip)]")
        .field_attribute("ChangeSummary.moved_paths", "#[serde(skip)]")
        .field_attribute("Run.started_unix_nano", time("started"))
        .field_attribute("Run.ended_unix_nano", time("ended"))
        .field_attribute("Identity.created_unix_nano", time("created"))
        .field_attribute("Token.issued_unix_nano", time("issued"))
        .field_attribute("Token.expires_unix_nano", time("expires"))
        .field_attribute("Receipt.sent_unix_nano", time("sent"))
        .field_attribute("Secret.set_unix_nano", time("set"))
        .field_attribute("Secret.set_unix_nano", "#[serde(skip_deserializing)]")
        .field_attribute("CapabilityRequest.requested_unix_nano", time("requested"))
        .field_attribute("CapabilityRequest.until_unix_nano", time("until"))
        .field_attribute("CapabilityRequest.standing_until_unix_nano", time("standing_until"))
        .field_attribute("Trigger.added_unix_nano", time("added"))
        .field_attribute("Trigger.next_unix_nano", time("next"))
        .field_attribute("Firing.fired_unix_nano", time("fired"))
        .compile_fds(descriptors)?;
    Ok(())
}
