//! The Rust toolchain, and the linker for BPF that must match it.

use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt as _;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context as _, Result, ensure};

use crate::apt;
use crate::cache::Cache;
use crate::checkout::Checkout;
use crate::process::{Run as _, command, is_on_path, progress};

/// The oldest Rust that builds agsh.
const RUST: &str = env!("CARGO_PKG_RUST_VERSION");
/// The LLVM of that Rust. bpf-linker reads rustc's bitcode, so the two must have the same.
const LLVM: u32 = 22;
const BPF_LINKER: [u32; 3] = [0, 13, 0];
/// The part of rust-src that `-Zbuild-std=core` needs, within the sysroot.
const CORE_SOURCE: &str = "lib/rustlib/src/rust/library/core/Cargo.toml";

pub fn sysroot() -> Result<PathBuf> {
    Ok(Path::new(&command("rustc").args(["--print", "sysroot"]).read()?).canonicalize()?)
}

/// Where the default Rust has moved on to another LLVM, gives this checkout one that fits and starts again under it.
pub fn select(checkout: &Checkout) -> Result<()> {
    let llvm = rustc_field("LLVM version")?;
    if version(&llvm).first() == Some(&LLVM) {
        return Ok(());
    }
    let already_selected = env::var("RUSTUP_TOOLCHAIN").is_ok_and(|name| name.starts_with(RUST));
    ensure!(
        is_on_path("rustup") && !already_selected,
        "rustc has LLVM {llvm}, not {LLVM}: use Rust {RUST} from rustup"
    );
    progress(format_args!("Selecting Rust {RUST} for this checkout, since the BPF linker needs LLVM {LLVM}"));
    command("rustup").args(["toolchain", "install", RUST, "--profile", "minimal", "--no-self-update"]).run()?;
    checkout.command("rustup").args(["override", "set", RUST]).run()?;
    let mut again = std::process::Command::new("rustup");
    Err(again.args(["run", RUST]).arg(env::current_exe()?).args(env::args_os().skip(1)).exec().into())
}

/// Adds a rustup component unless the sysroot has its `file`.
pub fn add_component(component: &str, file: &str) -> Result<()> {
    if sysroot()?.join(file).exists() {
        return Ok(());
    }
    progress(format_args!("Adding {component} to the Rust toolchain"));
    command("rustup").args(["component", "add", component]).run()
}

/// Adds the standard library for another processor.
pub fn add_target(target: &str) -> Result<()> {
    add_component(&format!("rust-std-{target}"), &format!("lib/rustlib/{target}"))
}

pub fn add_source(cache: &Cache) -> Result<()> {
    let _lock = cache.lock("rustup")?;
    match add_component("rust-src", CORE_SOURCE) {
        Err(error) if is_on_path("micromamba") => {
            progress(format_args!("{error}; taking rust-src from conda-forge"));
            link_source_from_conda(cache)
        }
        result => result,
    }
}

fn link_source_from_conda(cache: &Cache) -> Result<()> {
    let package = format!("rust-src={}", rustc_field("release")?);
    let prefix = cache.conda("rust-src", &package)?;
    let link = sysroot()?.join("lib/rustlib/src");
    // It dangles once the cache has been emptied.
    if link.is_symlink() {
        fs::remove_file(&link)?;
    }
    symlink(prefix.join("lib/rustlib/src"), &link).with_context(|| format!("cannot create {}", link.display()))
}

/// Installs what building bpf-linker needs, unless that is built already.
pub fn install_llvm(cache: &Cache) -> Result<()> {
    if has_bpf_linker() {
        return Ok(());
    }
    apt::install(cache, &[&format!("llvm-{LLVM}-dev"), &format!("libpolly-{LLVM}-dev")])
}

pub fn install_bpf_linker(cache: &Cache) -> Result<()> {
    let _lock = cache.lock("bpf-linker")?;
    if has_bpf_linker() {
        return Ok(());
    }
    progress("Building bpf-linker, which takes about a minute");
    let wanted = BPF_LINKER.map(|part| part.to_string()).join(".");
    command("cargo")
        .args(["install", "bpf-linker", "--version", &wanted, "--locked", "--force", "--no-default-features"])
        .arg(format!("--features=llvm-{LLVM}"))
        // LLVM does its work, so optimizing bpf-linker itself would only make this step slower.
        .arg("--debug")
        .env("CARGO_PROFILE_DEV_DEBUG", "false")
        .env("PATH", format!("/usr/lib/llvm-{LLVM}/bin:{}", env::var("PATH")?))
        .run()?;
    ensure!(
        has_bpf_linker(),
        "bpf-linker {wanted} is installed, but cargo's bin directory must come first on the PATH"
    );
    Ok(())
}

fn has_bpf_linker() -> bool {
    let banner = command("bpf-linker").arg("--version").read().unwrap_or_default();
    banner.split_whitespace().nth(1).is_some_and(|found| version(found).as_slice() >= BPF_LINKER.as_slice())
}

fn rustc_field(name: &str) -> Result<String> {
    let report = command("rustc").arg("-vV").read()?;
    let value = report.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    Ok(value.with_context(|| format!("`rustc -vV` reports no {name}"))?.to_owned())
}

fn version(text: &str) -> Vec<u32> {
    text.split('.').map_while(|part| part.parse().ok()).collect()
}
