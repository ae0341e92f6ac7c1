//! Generates the gRPC code.

use std::error::Error;
use std::path::{Path, PathBuf};

use prost::Message as _;

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    generate_grpc(&out)
}

fn generate_grpc(out: &Path) -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["agsh/v1/agsh.proto"], ["proto"])?;
    std::fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    // The JSON that the command line prints is these same messages, with the kind's fields lifted to the top.
    let time = |name| format!(r#"#[serde(rename = "{name}", serialize_with = "serialize_time")]"#);
    tonic_prost_build::configure()
        .btree_map(".")
        .type_attribute(".", "#[derive(serde::Serialize)]")
        .enum_attribute("Event.kind", r#"#[serde(tag = "kind", rename_all = "snake_case")]"#)
        .field_attribute("Event.kind", "#[serde(flatten)]")
        .field_attribute("Event.time_unix_nano", time("time"))
        .field_attribute("Run.started_unix_nano", time("started"))
        .compile_fds(descriptors)?;
    Ok(())
}
