//! `agsh doctor`: checks whether this host can enforce a manifest, and says how to fix what is missing.

use std::io::stdout;
use std::process::ExitCode;

use agsh_base::error::describe;
use agsh_base::home::Home;
use agsh_base::{output, text};
use agsh_host::{Host, files};
use agsh_ipc::check::Check;
use agsh_ipc::host_checks;
use agsh_ipc::installation::Installation;
use agsh_ipc::launch::{Reply, Request};
use agsh_policy::Mode;
use anyhow::bail;

use crate::flags::PolicyFlags;
use crate::services;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> ExitCode {
    let faulty_binaries = Installation::failed_check();
    let mut checks = host_checks::checks();
    // Only the enforcer can prove that the hooks deny access. Do not start it on a host that has already failed a
    // check.
    if faulty_binaries.is_none() && checks.iter().all(|check| check.ok) {
        match enforcer_checks(&Home::from_env()) {
            Ok(from_enforcer) => checks = from_enforcer,
            Err(error) => checks.push(Check::failed("services", describe(error.as_ref()), "run `sudo agsh doctor`")),
        }
    }
    checks.extend(faulty_binaries);
    let policy = check_policy(&Home::from_env());
    let verdict = if policy.iter().any(|check| !check.ok) {
        "agsh will refuse each run that needs a file which is not valid."
    } else if checks.iter().any(|check| !check.ok) {
        "agsh will not start a run of the bpf tier here. `--enforcement landlock` gives a weaker sandbox."
    } else if Host::load(&Home::from_env()).is_ok_and(|host| host.mode() == Some(Mode::Observe)) {
        "This host can enforce manifests, but is set to only observe them."
    } else {
        "This host enforces manifests."
    };
    checks.extend(policy);
    let ok = checks.iter().all(|check| check.ok);
    let report = if args.json {
        serde_json::json!({ "ok": ok, "checks": checks }).to_string()
    } else {
        format_checks(&checks, verdict)
    };
    if output::print(&mut stdout(), &report).is_ok() && ok { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Validates `host.toml`, the operator's roles and the user's own. It has no line if there are none of them.
fn check_policy(home: &Home) -> Vec<Check> {
    let user_config = PolicyFlags::default().user_directories().ok().map(|directories| directories.config);
    let home = Home { user_config, ..home.clone() };
    let paths = files::list(&home);
    let errors = paths.iter().filter_map(|path| files::check(&home, path).err());
    let mut checks: Vec<_> =
        errors.map(|error| Check::failed("policy", describe(&error), "correct the file")).collect();
    if checks.is_empty() {
        match Host::load(&home) {
            Err(error) => checks.push(Check::failed("policy", describe(&error), "correct the file")),
            Ok(_) if paths.is_empty() => {}
            Ok(host) if host.mode() == Some(Mode::Observe) => {
                checks
                    .push(Check::passed("policy", "valid; rollout.mode is \"observe\", so manifests are NOT enforced"));
            }
            Ok(_) => checks.push(Check::passed("policy", "host.toml and the roles are valid")),
        }
    }
    checks
}

fn enforcer_checks(home: &Home) -> anyhow::Result<Vec<Check>> {
    let connection = services::ensure(home)?;
    let enforcer = services::send_request(&home.launch_socket(), Some(connection), &Request::Check)?;
    match services::receive_reply(&enforcer)?.0 {
        Reply::Checked(checks) => Ok(checks),
        _ => bail!("the enforcer sent an unexpected reply"),
    }
}

fn format_checks(checks: &[Check], verdict: &str) -> String {
    let mut lines = Vec::new();
    for check in checks {
        let detail: Vec<_> = check.detail.lines().map(text::printable).collect();
        lines.push(format!("{:4}  {:14} {}", if check.ok { "ok" } else { "FAIL" }, check.name, detail.join("\n")));
        if let Some(fix) = &check.fix {
            lines.push(format!("{:20} fix: {fix}", ""));
        }
    }
    lines.push(verdict.into());
    lines.join("\n")
}
