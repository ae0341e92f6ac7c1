//! Runs the command that gives a secret's value, as the user and outside the sandbox.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use agsh_api::token::MAX_JSON_BYTES;
use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_policy::Evaluator;
use agsh_project::outside;
use tokio::io::AsyncReadExt as _;

use crate::lender::store::SecretCommand;

/// Long enough for a person to unlock a vault.
const TIMEOUT: Duration = Duration::from_mins(1);

/// Returns what the command prints. With `may_prompt` it can use the terminal, which is so only before the run has it.
/// No error has any of its output.
pub(crate) async fn run(stored: &SecretCommand, run: &Evaluator, may_prompt: bool) -> Result<Vec<u8>, String> {
    let mut command = std::process::Command::new("/bin/sh");
    command.args(["-c", &stored.command]).env_clear().envs(environment(stored, run)).current_dir("/");
    command.stdin(Stdio::null()).stdout(Stdio::piped());
    if !may_prompt {
        command.stderr(Stdio::null());
    }
    agsh_sys::command::start_fresh(&mut command, !may_prompt);
    let mut child = tokio::process::Command::from(command)
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| format!("cannot start its command: {error}"))?;
    let finish = async {
        let mut value = Vec::new();
        if let Some(output) = child.stdout.take() {
            output.take(MAX_JSON_BYTES as u64 + 1).read_to_end(&mut value).await?;
        }
        Ok::<_, std::io::Error>((child.wait().await?, value))
    };
    match tokio::time::timeout(TIMEOUT, finish).await {
        Ok(Ok((_, value))) if value.len() > MAX_JSON_BYTES => {
            Err(format!("its command printed over {MAX_JSON_BYTES} bytes"))
        }
        Ok(Ok((status, value))) if status.success() => Ok(value),
        Ok(Ok((status, _))) => Err(format!("its command failed ({status}); try it outside the run")),
        Ok(Err(error)) => Err(format!("cannot read from its command: {error}")),
        Err(_) => Err(format!("its command did not finish in {} s", TIMEOUT.as_secs())),
    }
}

/// Returns the user's variables, less what would let the run decide what is executed, such as `.venv/bin` in `PATH`, or
/// a `PYTHONPATH` in the workspace.
fn environment(stored: &SecretCommand, run: &Evaluator) -> BTreeMap<String, String> {
    let (workspace, home) = (&run.sealed().workspace, &run.sealed().home);
    // A device holds no code, and `GPG_TTY` names one.
    let is_writable = |real: &Path| {
        let file = if real.is_dir() { real.join("program") } else { real.into() };
        !real.starts_with("/dev") && run.decide_on_host(&file, Rights::WRITE).allowed
    };
    let texts = std::env::vars_os().map(|(name, value)| (name.into_string().ok(), value.into_string().ok()));
    let mut variables = texts.filter_map(|(name, value)| name.zip(value)).collect();
    outside::keep_safe_variables(&mut variables, workspace, is_writable);
    let is_safe = |directory: &PathBuf| {
        directory.is_absolute()
            && !outside::is_of_a_repository(directory, home)
            && outside::resolve(directory, workspace).is_some_and(|real| !is_writable(&real))
    };
    let path = std::env::join_paths(std::env::split_paths(&stored.path).filter(is_safe)).unwrap_or_default();
    variables.extend([("PATH".into(), text::from_os(path)), ("HOME".into(), text::from_os(home))]);
    variables
}
