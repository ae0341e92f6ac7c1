//! `agsh check`: seals and compiles a manifest as the start of a run would, but starts nothing.

use std::io::Write as _;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use agsh_base::error::describe;
use agsh_base::home::Home;
use agsh_base::{output, text};
use agsh_host::files;
use agsh_manifest::redacted;
use agsh_policy::{Evaluator, Mounts, Roles, SealedManifest, compile};
use anyhow::Context as _;

use crate::flags::PolicyFlags;

#[derive(clap::Args)]
pub struct Args {
    /// The manifest file.
    #[arg(required_unless_present = "host")]
    file: Option<PathBuf>,
    /// Validate this file as a host.toml instead, and the roles in the directory `roles` beside it.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["file", "workspace", "user"])]
    host: Option<PathBuf>,
    /// The project's directory [default: the current one].
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// The run's user, by name or uid. Only root may name another user.
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Print the sealed manifest and its hash as JSON.
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> ExitCode {
    let name =
        args.file.as_ref().or(args.host.as_ref()).map(|path| text::printable(&text::from_os(path))).unwrap_or_default();
    let flags = PolicyFlags { manifest: args.file, workspace: args.workspace, user: args.user, ..Default::default() };
    let result = match &args.host {
        Some(host) => check_host(host).map(|()| None),
        None => check(&flags).map(Some),
    };
    let report = match (&result, args.json) {
        (Ok(None), false) => Some(format!("{name} is valid, and so is each role beside it")),
        (Ok(None), true) => Some(r#"{"valid":true}"#.into()),
        (Ok(Some(sealed)), false) => Some(format!("{name} is valid (sha256 {})", redacted::sha256(sealed))),
        (Ok(Some(sealed)), true) => {
            Some(format!(r#"{{"valid":true,"sha256":"{}","sealed":{}}}"#, redacted::sha256(sealed), sealed.canonical()))
        }
        (Err(error), json) => {
            output::report(error);
            if json {
                Some(serde_json::json!({ "valid": false, "error": describe(error.as_ref()) }).to_string())
            } else {
                None
            }
        }
    };
    if let Some(report) = report {
        // The exit status carries the answer even if the reader has gone.
        let _ = writeln!(std::io::stdout(), "{report}");
    }
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn check_host(path: &Path) -> anyhow::Result<()> {
    let home = Home::from_env();
    files::check_host(&home, path)?;
    let beside = Home { config: path.parent().unwrap_or(path).into(), ..home };
    Ok(Roles::files(&beside).iter().try_for_each(|role| files::check(&beside, role))?)
}

fn check(flags: &PolicyFlags) -> anyhow::Result<SealedManifest> {
    let sealed = flags.seal_as_user(&Home::from_env())?;
    let mounts = own_mounts()?;
    for sealed in sealed.sandboxes() {
        compile::compile(&sealed, &mounts)?;
        for warning in Evaluator::new(sealed)?.cancelled_grants() {
            eprintln!("agsh: warning: {warning}");
        }
    }
    Ok(sealed)
}

/// Returns this process's mounts. A run has the same ones, plus its private directories.
pub(crate) fn own_mounts() -> anyhow::Result<Mounts> {
    Ok(Mounts::parse(&std::fs::read("/proc/self/mountinfo").context("cannot read /proc/self/mountinfo")?)?)
}
