//! `agsh doctor`: checks whether this host can enforce a manifest, and says how to fix what is missing.

use std::io::stdout;
use std::process::ExitCode;

use agsh_base::error::{Error, describe};
use agsh_base::home::Home;
use agsh_base::{output, text};
use agsh_host::{Host, files};
use agsh_ipc::account::Account;
use agsh_ipc::check::Check;
use agsh_ipc::installation::Installation;
use agsh_ipc::launch::{Reply, Request};
use agsh_ipc::run::Tier;
use agsh_ipc::{host_checks, privileges};
use agsh_policy::Mode;
use anyhow::bail;

use crate::flags::PolicyFlags;
use crate::{choices, services};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    /// The tier to check. If the default tier fails, the Landlock tier is described too.
    #[arg(long, value_parser = choices::tier(), value_name = "TIER", default_value = "bpf")]
    enforcement: Tier,
}

pub fn run(args: &Args) -> ExitCode {
    let is_bpf = args.enforcement == Tier::Bpf;
    let faulty_binaries = Installation::failed_check();
    let mut checks = if is_bpf { check_bpf_tier(faulty_binaries.is_none()) } else { Vec::new() };
    checks.extend(faulty_binaries);
    let policy = check_policy(&Home::from_env());
    let host = Host::load(&Home::from_env());
    let is_refused = checks.iter().any(|check| !check.ok);
    let landlock = if is_refused || !is_bpf { check_landlock_tier(host.as_ref().ok()) } else { Vec::new() };
    let has_landlock = landlock.iter().all(|check| check.ok) && checks.iter().all(|check| check.name != "binaries");
    let verdict = if policy.iter().any(|check| !check.ok) {
        "agsh will refuse each run that needs a file which is not valid."
    } else if !has_landlock {
        if is_bpf { "agsh will not start a run of either tier here." } else { "agsh will not start such a run here." }
    } else if is_refused {
        "agsh will not start a run of the bpf tier here. `--enforcement landlock` gives a weaker sandbox."
    } else if !is_bpf {
        "`--enforcement landlock` works here, and holds a run's programs to that part of its manifest."
    } else if host.is_ok_and(|host| host.mode() == Some(Mode::Observe)) {
        "This host can enforce manifests, but is set to only observe them."
    } else {
        "This host enforces manifests."
    };
    checks.extend(policy.into_iter().chain(landlock));
    let ok = checks.iter().all(|check| check.ok);
    let report = if args.json {
        serde_json::json!({ "ok": ok, "checks": checks }).to_string()
    } else {
        format_checks(&checks, verdict)
    };
    if output::print(&mut stdout(), &report).is_ok() && ok { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn check_bpf_tier(has_binaries: bool) -> Vec<Check> {
    let mut checks = host_checks::checks_of_caller(&Home::from_env());
    // Only the enforcer can prove that the hooks deny access. Do not start it on a host that has already failed a
    // check.
    if has_binaries && checks.iter().all(|check| check.ok) {
        match enforcer_checks(&Home::from_env()) {
            Ok(from_enforcer) => checks = from_enforcer,
            Err(error) => checks.push(Check::failed("services", describe(error.as_ref()), "run `sudo agsh doctor`")),
        }
    }
    checks
}

/// Takes the first steps of a run of the Landlock tier, after which this process has no privileges left.
fn check_landlock_tier(host: Option<&Host>) -> Vec<Check> {
    /// Root is allowed namespaces that a run's user is not, so it tries them as another user.
    const NOBODY: u32 = 65_534;
    let check = || {
        host.map_or(Ok(()), |host| host.check_tier(false)).map_err(Error::wrap)?;
        privileges::require_basic()?;
        let abi = agsh_landlock::abi::abi()?;
        let namespace = Account::from_arguments(&[NOBODY; 2])?.assume_in_namespaces()?;
        Ok(agsh_landlock::checks::describe(abi, namespace))
    };
    check().unwrap_or_else(|error: Error| {
        vec![Check { name: "landlock".into(), ok: false, detail: error.to_string(), fix: None }]
    })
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
