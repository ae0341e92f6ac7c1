//! Generates the gRPC code and the list of shipped roles.

use std::error::Error;
use std::path::{Path, PathBuf};

use prost::Message as _;

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    list_roles(&out)?;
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

/// Embeds each file of `policies/`, so that a new role needs no code.
fn list_roles(out: &Path) -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../policies");
    let mut roles = Vec::new();
    for entry in std::fs::read_dir("../policies")? {
        let path = entry?.path();
        let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".toml"));
        if let Some(name) = name.filter(|&name| name != "host") {
            roles.push(format!("({name:?}, {:?})", std::fs::read_to_string(&path)?));
        }
    }
    roles.sort();
    Ok(std::fs::write(out.join("roles.rs"), format!("&[{}]", roles.join(", ")))?)
}
