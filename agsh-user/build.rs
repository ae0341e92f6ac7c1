//! Builds the BPF programs, and generates the gRPC code and the lists of shipped roles and guards.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;

use prost::Message as _;

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    build_programs(&out)?;
    list_policies("../policies", &out.join("roles.rs"))?;
    list_policies("../policies/guards", &out.join("guards.rs"))?;
    generate_grpc(&out)
}

/// Runs a second cargo, since the BPF target needs its own `core` and its own flags.
fn build_programs(out: &Path) -> Result<(), Box<dyn Error>> {
    const TARGET: &str = "bpfel-unknown-none";
    for input in ["../agsh-ebpf", "../agsh-common"] {
        println!("cargo::rerun-if-changed={input}");
    }
    if Command::new("bpf-linker").arg("--version").output().is_err() {
        return Err("bpf-linker is not on the PATH; `cargo xtask setup` installs it".into());
    }
    // Beside the profile's own directories, so that checks, tests and builds share one.
    let target_dir = out.ancestors().nth(3).unwrap_or(out).join("bpf");
    let architecture = format!("--cfg=bpf_target_arch=\"{}\"", std::env::var("CARGO_CFG_TARGET_ARCH")?);
    let status = Command::new(std::env::var_os("CARGO").ok_or("cargo did not set CARGO")?)
        .args(["build", "--package", "agsh-ebpf", "--profile", "bpf", "--target", TARGET, "-Zbuild-std=core"])
        .arg("--target-dir")
        .arg(&target_dir)
        // Lets a stable toolchain build `core`. It is set here because `cargo install` reads no cargo config.
        .env("RUSTC_BOOTSTRAP", "1")
        // Instructions on 32 bits, which every supported kernel takes, make the hooks shorter.
        .env("CARGO_ENCODED_RUSTFLAGS", [architecture.as_str(), "-Ctarget-cpu=v3", "-Clink-arg=--btf"].join("\x1f"))
        // An incremental build inlines less, and the verifier refuses what comes of that.
        .env("CARGO_INCREMENTAL", "0")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("the BPF programs did not build; `cargo xtask setup` installs what they need".into());
    }
    std::fs::copy(target_dir.join(TARGET).join("bpf/agsh-ebpf"), out.join("agsh-ebpf"))?;
    Ok(())
}

fn generate_grpc(out: &Path) -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["agsh/v1/agsh.proto"], ["proto"])?;
    std::fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    // The JSON that the command line prints is these same messages, with the kind's fields lifted to the top.
    let time = |name| format!(r#"#[serde(rename = "{name}", serialize_with = "serialize_time")]"#);
    tonic_prost_build::configure()
        .btree_map(".")
        .boxed("TriggerChanged.trigger")
        .type_attribute(".", "#[derive(serde::Serialize)]")
        .enum_attribute("Event.kind", r#"#[serde(tag = "kind", rename_all = "snake_case")]"#)
        .field_attribute("Event.kind", "#[serde(flatten)]")
        .field_attribute("Event.time_unix_nano", time("time"))
        .field_attribute("ExporterStatus.advanced_unix_nano", time("advanced"))
        .field_attribute("Run.started_unix_nano", time("started"))
        .field_attribute("Run.ended_unix_nano", time("ended"))
        .field_attribute("Identity.created_unix_nano", time("created"))
        .field_attribute("Token.issued_unix_nano", time("issued"))
        .field_attribute("Token.expires_unix_nano", time("expires"))
        .field_attribute("Receipt.sent_unix_nano", time("sent"))
        .field_attribute("Secret.set_unix_nano", time("set"))
        .field_attribute("CapabilityRequest.requested_unix_nano", time("requested"))
        .field_attribute("CapabilityRequest.until_unix_nano", time("until"))
        .field_attribute("CapabilityRequest.standing_until_unix_nano", time("standing_until"))
        .field_attribute("Trigger.added_unix_nano", time("added"))
        .field_attribute("Trigger.next_unix_nano", time("next"))
        .field_attribute("Firing.fired_unix_nano", time("fired"))
        .compile_fds(descriptors)?;
    Ok(())
}

/// Embeds each file of a directory, so that a new role or group of guards needs no code.
fn list_policies(directory: &str, list: &Path) -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={directory}");
    let mut files = Vec::new();
    for entry in std::fs::read_dir(directory)? {
        let path = entry?.path();
        let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".toml"));
        if let Some(name) = name.filter(|&name| name != "host") {
            files.push(format!("({name:?}, {:?})", std::fs::read_to_string(&path)?));
        }
    }
    files.sort();
    Ok(std::fs::write(list, format!("&[{}]", files.join(", ")))?)
}
