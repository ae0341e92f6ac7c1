//! `agsh doctor`

use std::io::stdout;
use std::process::ExitCode;

use anyhow::bail;

use super::{client, services};
use crate::enforcer::kernel::host;
use crate::enforcer::messages::{Check, Reply, Request};
use crate::home::Home;
use crate::text;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> ExitCode {
    let mut checks = host::checks();
    // Only the enforcer can show a denial, and it is pointless to start it on a host that cannot deny.
    if checks.iter().all(|check| check.ok) {
        match ask_enforcer(&Home::from_env()) {
            Ok(theirs) => checks = theirs,
            Err(error) => checks.push(Check::failed("services", format!("{error:#}"), "run `sudo agsh doctor`")),
        }
    }
    let ok = checks.iter().all(|check| check.ok);
    let report =
        if args.json { serde_json::json!({ "ok": ok, "checks": checks }).to_string() } else { describe(&checks, ok) };
    if client::print(&mut stdout(), &report).is_ok() && ok { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn ask_enforcer(home: &Home) -> anyhow::Result<Vec<Check>> {
    services::ensure(home)?;
    match services::hear(&services::ask(&home.launch_socket(), &Request::Check)?)?.0 {
        Reply::Checked(checks) => Ok(checks),
        _ => bail!("the enforcer answered another question"),
    }
}

fn describe(checks: &[Check], ok: bool) -> String {
    let mut lines = Vec::new();
    for check in checks {
        let detail: Vec<_> = check.detail.lines().map(text::printable).collect();
        lines.push(format!("{:4}  {:14} {}", if check.ok { "ok" } else { "FAIL" }, check.name, detail.join("\n")));
        lines.extend(check.fix.iter().map(|fix| format!("{:20} fix: {fix}", "")));
    }
    lines.push(if ok {
        "This host enforces manifests.".into()
    } else {
        "agsh will not start a run of the bpf tier here. `--enforcement landlock` gives a weaker cage.".into()
    });
    lines.join("\n")
}
