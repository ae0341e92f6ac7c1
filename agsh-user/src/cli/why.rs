//! `agsh why`: says what a run's kernel table would decide, and by which rule.

use std::ffi::{OsStr, OsString};
use std::io::Write as _;
use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use agsh_common::rights::Rights;
use agsh_common::table::{Device, Table};
use anyhow::{Context as _, anyhow, ensure};

use super::check::own_mounts;
use super::client;
use super::flags::PolicyFlags;
use crate::home::Home;
use crate::policy::{self, Access, Decision, Judge, Mounts, Sealed, Want};
use crate::text;

const DENIED: u8 = 1;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    policy: PolicyFlags,
    /// Ignored, so that the flags of a run can be pasted here.
    #[arg(long, value_name = "TIER", value_parser = ["bpf", "landlock"])]
    enforcement: Option<String>,
    /// Print the decision as JSON.
    #[arg(long)]
    json: bool,
    operation: Operation,
    /// A path (a relative one starts at the workspace), HOST:PORT, @NAME for an abstract socket, or a URL
    /// with perhaps a method before it.
    target: OsString,
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq, Eq)]
enum Operation {
    Read,
    Write,
    Exec,
    Connect,
    Listen,
    Unix,
    Http,
}

#[expect(clippy::needless_pass_by_value, reason = "every command has this signature")]
pub fn run(args: Args) -> ExitCode {
    let report = |decision: Decision| {
        let text = if args.json { serde_json::to_string(&decision)? } else { decision.message };
        // The exit status carries the answer even if the reader has gone.
        let _ = writeln!(std::io::stdout(), "{text}");
        Ok(if decision.allowed { ExitCode::SUCCESS } else { DENIED.into() })
    };
    decide(&args).and_then(report).unwrap_or_else(|error| {
        client::report(&error);
        client::FAILED.into()
    })
}

fn decide(args: &Args) -> anyhow::Result<Decision> {
    ensure!(!args.target.is_empty(), "the target is empty");
    let flags = args.policy.with_task()?.flags;
    let sealed = flags.seal(&flags.read()?, &flags.user()?, &Home::from_env())?;
    let mounts = own_mounts()?;
    let table = policy::compile(&sealed, &mounts)?;
    let judge = Judge::new(sealed)?;
    match (args.operation, args.target.as_bytes()) {
        (Operation::Connect | Operation::Listen | Operation::Http, target) => {
            let target = text::from_bytes(target);
            decide_network(&judge, args.operation, &target)
                .map_err(|problem| anyhow!(text::printable(&format!("cannot use `{target}`: {problem}"))))
        }
        (Operation::Unix, [b'@', name @ ..]) => Ok(judge.decide(&Access::Abstract(name.into()))),
        (operation, _) => {
            let path = locate(&args.target, operation, judge.sealed())?;
            let kind = path.metadata().map(|status| status.file_type());
            let need = match operation {
                Operation::Write if kind.as_ref().is_ok_and(std::fs::FileType::is_dir) => Rights::WRITE_DIR,
                Operation::Write if args.target.as_bytes().ends_with(b"/") && kind.is_err() => Rights::WRITE_DIR,
                Operation::Write => Rights::WRITE,
                Operation::Exec => Rights::EXEC,
                Operation::Unix => Rights::UNIX,
                _ => Rights::READ,
            };
            Ok(decide_path(&judge, &mounts, &table, &path, need))
        }
    }
}

fn decide_network(judge: &Judge, operation: Operation, target: &str) -> Result<Decision, String> {
    let want = match operation {
        Operation::Http => {
            let (method, url) = target.split_once(' ').unwrap_or(("GET", target));
            Want::Request(method.into(), url.into())
        }
        Operation::Listen => Want::Listen(target.into()),
        _ => Want::Connect(target.into()),
    };
    judge.decide_want(&want, judge.sealed())
}

/// The real file that the run would reach by this name.
fn locate(target: &OsStr, operation: Operation, sealed: &Sealed) -> anyhow::Result<PathBuf> {
    let target = Path::new(target);
    let mut path =
        target.strip_prefix("~").map_or_else(|_| sealed.workspace.join(target), |rest| sealed.home.join(rest));
    if operation == Operation::Exec && !target.as_os_str().as_bytes().contains(&b'/') && !path.is_file() {
        let search = std::env::var_os("PATH").unwrap_or_default();
        let mut programs = std::env::split_paths(&search).map(|dir| sealed.workspace.join(dir).join(target));
        path = programs.find(|program| program.is_file()).context("no such program is on the PATH; give its path")?;
    }
    let path = policy::real_path(&path)?;
    let Ok(rest) = path.strip_prefix("/proc/self") else { return Ok(path) };
    let mut names = rest.iter();
    let is_link = names.next().is_some_and(|name| match name.as_bytes() {
        b"fd" => names.next().is_some(),
        name => matches!(name, b"cwd" | b"exe" | b"root"),
    });
    ensure!(!is_link, "the target stands for a different file in each process; ask about that file");
    Ok(Path::new("/proc").join(std::process::id().to_string()).join(rest).components().collect())
}

fn decide_path(judge: &Judge, mounts: &Mounts, table: &Table, path: &Path, need: Rights) -> Decision {
    let sealed = judge.sealed();
    if let Some(dir) = sealed.private_dir_of(path) {
        // Whoever names something that the host has in its /tmp means the host's file, not the run's own.
        let top = path.ancestors().find(|above| above.parent() == Some(dir));
        let is_hosts = top.is_some_and(Path::exists) && !sealed.kept.iter().any(|kept| kept.starts_with(path));
        return if is_hosts {
            judge.decide_hidden(path, dir, need)
        } else {
            judge.decide(&Access::Path { path: path.into(), need })
        };
    }
    let Some((device, within)) = mounts.locate(path) else { return judge.decide_aliased(path, &[], need) };
    let mut aliases = mounts.aliases(device, &within);
    aliases.retain(|alias| alias != path && sealed.private_dir_of(alias).is_none());
    let mut decision = judge.decide_aliased(path, &aliases, need);
    let folds_names = table.device(device).is_some_and(|device| device.flags & Device::FOLDS_NAMES != 0);
    if decision.allowed && folds_names && !table.rights(device, &within).contains(need) {
        decision.refuse_for_folding();
    }
    decision
}
