//! `agsh why`: reports whether a run would be allowed an operation, and which rule decides that.

use std::ffi::{OsStr, OsString};
use std::fmt::Write as _;
use std::io::Write as _;
use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use agsh_base::exit_code::FAILED;
use agsh_base::home::Home;
use agsh_base::{output, text};
use agsh_common::net::{Address, NetRequest};
use agsh_common::rights::Rights;
use agsh_common::table::{Device, Table};
use agsh_ipc::run::Tier;
use agsh_landlock::predict::landlock_enforces;
use agsh_manifest::{AccessQuery, guards, query};
use agsh_policy::{Access, Decision, Evaluator, Mounts, SealedManifest, address, compile, links};
use anyhow::{Context as _, anyhow, ensure};
use serde::Serialize;

use crate::choices;
use crate::commands::check::own_mounts;
use crate::flags::{MergedFlags, PolicyFlags};

const DENIED: u8 = 1;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    policy: PolicyFlags,
    /// The enforcement tier to answer for [default: bpf].
    #[arg(long, value_parser = choices::tier(), value_name = "TIER")]
    enforcement: Option<Tier>,
    /// Answer for the run's own command under the manifest's [engine], and not for the run's verbs.
    #[arg(long)]
    engine: bool,
    /// Answer for the sandbox of this server of the manifest.
    #[arg(long, value_name = "NAME", conflicts_with = "engine")]
    server: Option<String>,
    /// Answer for a process under this command, as in 'npm install'. Words like NAME=value before it are its variables.
    #[arg(long, value_name = "WORDS")]
    command: Option<String>,
    /// The working directory of --command, from the workspace.
    #[arg(long, value_name = "DIR", requires = "command")]
    cwd: Option<PathBuf>,
    /// Answer for the time after every switch of [[after]] is thrown.
    #[arg(long)]
    after: bool,
    /// Print the decision as JSON.
    #[arg(long)]
    json: bool,
    operation: Operation,
    /// A path (absolute, or relative to the workspace), HOST:PORT, @NAME for an abstract socket, a URL with an
    /// optional HTTP method before it, or a verb.
    target: OsString,
    /// The program's arguments, for exec. Put `--` before them if one starts with a dash.
    arguments: Vec<String>,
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
    Call,
}

#[expect(clippy::needless_pass_by_value, reason = "every command has this signature")]
pub fn run(args: Args) -> ExitCode {
    let report = |answer: Answer| {
        let status = if answer.decision.allowed { ExitCode::SUCCESS } else { DENIED.into() };
        let engine = answer
            .engine
            .as_ref()
            .map(|engine| format!("\nFor the run's own command, under [engine]: {}", engine.decision.message));
        let text = if args.json {
            serde_json::to_string(&answer)?
        } else {
            answer.decision.message + &engine.unwrap_or_default()
        };
        // The exit status carries the answer even if the reader has gone.
        let _ = writeln!(std::io::stdout(), "{text}");
        Ok(status)
    };
    decide(&args).and_then(report).unwrap_or_else(|error| {
        output::report(&error);
        FAILED.into()
    })
}

#[derive(Serialize)]
struct Answer {
    #[serde(flatten)]
    decision: Decision,
    /// The verbs refuse the operation, but this tier does not stop a program from doing it directly.
    only_verbs_refuse: bool,
    /// Where each switch is written that the operation throws.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    throws: Vec<String>,
    /// The answer for the manifest's `[engine]`, if it differs from this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    engine: Option<Box<Self>>,
}

fn decide(args: &Args) -> anyhow::Result<Answer> {
    ensure!(!args.target.is_empty(), "the target is empty");
    ensure!(args.arguments.is_empty() || args.operation == Operation::Exec, "only exec takes words after its target");
    let MergedFlags { policy: flags, enforcement, .. } = args.policy.merge_task_file()?;
    let tier = args.enforcement.or(enforcement).unwrap_or_default();
    let sealed = flags.seal_as_user(&Home::from_env())?;
    if let Some(name) = &args.server {
        let missing = || format!("the manifest has no local server {}", text::quoted(name));
        return answer(args, sealed.for_server(name).with_context(missing)?, tier);
    }
    let engine = sealed.for_engine().map(|engine| answer(args, engine, tier)).transpose()?;
    if args.engine {
        return engine.context("the manifest has no [engine]; drop --engine");
    }
    let own = answer(args, sealed, tier)?;
    Ok(Answer { engine: engine.filter(|engine| engine.decision.allowed != own.decision.allowed).map(Box::new), ..own })
}

fn answer(args: &Args, mut sealed: SealedManifest, tier: Tier) -> anyhow::Result<Answer> {
    if args.operation == Operation::Read {
        let path = locate(&args.target, args.operation, &sealed)?;
        if !path.exists() {
            guards::hide_if_secret(&mut sealed, &path)?;
        }
    }
    let whole = Evaluator::new(sealed)?;
    let sealed = whole.sealed();
    let active = if args.after { u8::MAX } else { 0 };
    let programs = if tier == Tier::Bpf { layers(args, sealed) } else { 0 };
    let evaluator =
        if (programs, active) == (0, 0) { whole.clone() } else { query::narrowed(&whole, programs, active)? };
    let access_query = access_query(args, sealed)?;
    let (mut decision, access) = evaluate(args, &access_query, &evaluator, sealed)?;
    if decision.allowed && args.operation == Operation::Exec {
        let program = text::from_os(&args.target);
        let words = [program.clone()].into_iter().chain(args.arguments.clone()).collect();
        let gate =
            query::decide(&evaluator, &AccessQuery::Command(program, words), sealed).map_err(anyhow::Error::msg)?;
        if !gate.allowed {
            return Ok(Answer { decision: gate, only_verbs_refuse: false, throws: Vec::new(), engine: None });
        }
    }
    let throwing = if decision.allowed { query::throws(sealed, &access_query) & !active } else { 0 };
    let throws = sealed.switches.iter().enumerate().filter(|(index, _)| throwing >> index & 1 != 0);
    let throws: Vec<_> = throws.map(|(_, switch)| switch.origin.clone()).collect();
    for origin in &throws {
        let _ = write!(decision.message, " That throws the switch at {}.", text::printable(origin));
    }
    let only_verbs_refuse = match access {
        Some(_) if tier == Tier::Landlock && decision.source() == "after" => true,
        Some(access) if tier == Tier::Landlock && !decision.allowed => !landlock_enforces(&whole, &access)?,
        _ => false,
    };
    if only_verbs_refuse {
        decision.allowed = true;
        decision.message = text::printable(&format!(
            "agsh's landlock tier does not keep a program from this {} of {}, though the verbs refuse it: {}. \
             Use the default tier to hold it.",
            decision.operation, decision.target, decision.rule
        ));
    }
    Ok(Answer { decision, only_verbs_refuse, throws, engine: None })
}

/// Returns the layers of `[[programs]]` that hold under `--command`.
fn layers(args: &Args, sealed: &SealedManifest) -> u8 {
    let Some(command) = &args.command else { return 0 };
    let all: Vec<String> = command.split_whitespace().map(Into::into).collect();
    let (variables, words) = all.split_at(all.iter().take_while(|word| word.contains('=')).count());
    let cwd = sealed.workspace.join(args.cwd.as_deref().unwrap_or(Path::new(""))).components().collect::<PathBuf>();
    query::rule_on(sealed, words.first().map_or("", String::as_str), words, variables, &cwd).layers
}

fn access_query(args: &Args, sealed: &SealedManifest) -> anyhow::Result<AccessQuery> {
    let target = text::from_os(&args.target);
    Ok(match args.operation {
        Operation::Call => AccessQuery::Verb(target),
        Operation::Http => {
            let (method, url) = target.split_once(' ').unwrap_or(("GET", &target));
            AccessQuery::Request(method.into(), url.into())
        }
        Operation::Listen => AccessQuery::Listen(target),
        Operation::Connect => AccessQuery::Connect(target),
        Operation::Read | Operation::Exec => {
            AccessQuery::Path(locate(&args.target, args.operation, sealed)?, Rights::READ)
        }
        Operation::Write | Operation::Unix => AccessQuery::Path(target.into(), Rights::NONE),
    })
}

/// Evaluates the operation. Also returns the access that a program would request from the kernel, or `None` if the
/// operation goes through the broker.
fn evaluate(
    args: &Args,
    access_query: &AccessQuery,
    evaluator: &Evaluator,
    sealed: &SealedManifest,
) -> anyhow::Result<(Decision, Option<Access>)> {
    let mounts = own_mounts()?;
    let table = compile::compile(sealed, &mounts)?;
    match (args.operation, args.target.as_bytes()) {
        (Operation::Connect | Operation::Listen | Operation::Http | Operation::Call, target) => {
            let target = text::from_bytes(target);
            let decision = query::decide(evaluator, access_query, sealed)
                .map_err(|problem| anyhow!(text::printable(&format!("cannot use `{target}`: {problem}"))))?;
            if matches!(args.operation, Operation::Http | Operation::Call) {
                return Ok((decision, None));
            }
            // Landlock restricts ports and not addresses, so any address can stand in for a host name.
            let port = address::parse_destination(&target)
                .ok()
                .map(|(protocol, _, port)| NetRequest::connect(protocol, Address::ANY_V6, port));
            let request = address::parse_request(&target, args.operation == Operation::Listen).ok().or(port);
            Ok((decision, request.map(Access::Net)))
        }
        (Operation::Unix, [b'@', name @ ..]) => {
            let access = Access::Abstract(name.into());
            Ok((evaluator.decide(&access), Some(access)))
        }
        (operation, _) => {
            let path = locate(&args.target, operation, evaluator.sealed())?;
            let kind = path.metadata().map(|status| status.file_type());
            let need = match operation {
                Operation::Write if kind.as_ref().is_ok_and(std::fs::FileType::is_dir) => Rights::WRITE_DIR,
                Operation::Write if args.target.as_bytes().ends_with(b"/") && kind.is_err() => Rights::WRITE_DIR,
                // A git object can be created but never changed. Changing an existing one takes the right to remove it.
                Operation::Write if kind.is_ok() && evaluator.rights(&path).is_write_once() => Rights::REMOVE,
                Operation::Write => Rights::WRITE,
                Operation::Exec => Rights::EXEC,
                Operation::Unix => Rights::UNIX,
                _ => Rights::READ,
            };
            Ok((decide_path(evaluator, &mounts, &table, &path, need), Some(Access::Path { path, need })))
        }
    }
}

/// Resolves `target` to the real path that the run would reach by that name.
fn locate(target: &OsStr, operation: Operation, sealed: &SealedManifest) -> anyhow::Result<PathBuf> {
    let target = Path::new(target);
    let mut path =
        target.strip_prefix("~").map_or_else(|_| sealed.workspace.join(target), |rest| sealed.home.join(rest));
    if operation == Operation::Exec && !target.as_os_str().as_bytes().contains(&b'/') && !path.is_file() {
        let search = std::env::var_os("PATH").unwrap_or_default();
        let mut programs = std::env::split_paths(&search).map(|dir| sealed.workspace.join(dir).join(target));
        path = programs.find(|program| program.is_file()).context("no such program is on the PATH; give its path")?;
    }
    let path = links::real_path(&path)?;
    let Ok(rest) = path.strip_prefix("/proc/self") else { return Ok(path) };
    let mut names = rest.iter();
    let is_link = names.next().is_some_and(|name| match name.as_bytes() {
        b"fd" => names.next().is_some(),
        name => matches!(name, b"cwd" | b"exe" | b"root"),
    });
    ensure!(!is_link, "the target stands for a different file in each process; ask about that file");
    Ok(Path::new("/proc").join(std::process::id().to_string()).join(rest).components().collect())
}

fn decide_path(evaluator: &Evaluator, mounts: &Mounts, table: &Table, path: &Path, need: Rights) -> Decision {
    let sealed = evaluator.sealed();
    if let Some(dir) = sealed.private_dir_of(path) {
        // If the host has this entry in its own /tmp, assume that the user means the host's file, which the run's
        // private directory hides.
        let top = path.ancestors().find(|above| above.parent() == Some(dir));
        let is_hosts = top.is_some_and(Path::exists) && !sealed.kept.iter().any(|kept| kept.starts_with(path));
        return if is_hosts {
            evaluator.decide_hidden(path, dir, need)
        } else {
            evaluator.decide(&Access::Path { path: path.into(), need })
        };
    }
    let Some((device, within)) = mounts.locate(path) else { return evaluator.decide_aliased(path, &[], need) };
    let mut aliases = mounts.aliases(device, &within);
    aliases.retain(|alias| alias != path && sealed.private_dir_of(alias).is_none());
    let mut decision = evaluator.decide_file(path, &aliases, need, path.is_dir());
    let folds_names = table.device(device).is_some_and(|device| device.flags & Device::FOLDS_NAMES != 0);
    if decision.allowed && folds_names && !table.rights(device, &within).contains(need) {
        decision.refuse_for_folding();
    }
    decision
}
