//! Builds the BPF programs.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    build_programs(&out)
}

/// Runs a second cargo, since the BPF target needs its own `core` and its own flags.
fn build_programs(out: &Path) -> Result<(), Box<dyn Error>> {
    const TARGET: &str = "bpfel-unknown-none";
    for input in ["../../../agsh-ebpf", "../../../agsh-common"] {
        println!("cargo::rerun-if-changed={input}");
    }
    if Command::new("bpf-linker").arg("--version").output().is_err() {
        return Err("bpf-linker is not on the PATH; `cargo xtask setup` installs it".into());
    }
    // This directory lies beside the profile's own ones, so that checks, tests and builds share one BPF build.
    let target_dir = out.ancestors().nth(3).unwrap_or(out).join("bpf");
    let architecture = format!("--cfg=bpf_target_arch=\"{}\"", std::env::var("CARGO_CFG_TARGET_ARCH")?);
    let status = Command::new(std::env::var_os("CARGO").ok_or("cargo did not set CARGO")?)
        .args(["build", "--package", "agsh-ebpf", "--profile", "bpf", "--target", TARGET, "-Zbuild-std=core"])
        .arg("--target-dir")
        .arg(&target_dir)
        // Lets a stable toolchain build `core`. It is set here because `cargo install` reads no cargo config.
        .env("RUSTC_BOOTSTRAP", "1")
        // v3 adds 32-bit instructions, which make the hooks shorter. Every supported kernel has them.
        .env("CARGO_ENCODED_RUSTFLAGS", [architecture.as_str(), "-Ctarget-cpu=v3", "-Clink-arg=--btf"].join("\x1f"))
        // An incremental build inlines less, and the verifier rejects the resulting code.
        .env("CARGO_INCREMENTAL", "0")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("the BPF programs did not build; `cargo xtask setup` installs what they need".into());
    }
    std::fs::copy(target_dir.join(TARGET).join("bpf/agsh-ebpf"), out.join("agsh-ebpf"))?;
    Ok(())
}
