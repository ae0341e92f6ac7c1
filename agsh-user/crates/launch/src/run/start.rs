//! Starts the run that the flags describe: a top-level run or, from inside a run, a child.

use agsh_base::home::{Home, RUN_VARIABLE};
use agsh_base::output;
use agsh_ipc::launch::{SILENCE_TIMEOUT, Spawn};
use anyhow::ensure;

use crate::broker_client::BrokerClient;
use crate::run::client::Launched;
use crate::run::prepare::RunFlags;
use crate::run::retry::{self, MAX_WAIT_FOR_ROOM, WaitBudget};
use crate::run::work::Work;
use crate::services::TransientError;

/// Starts a run, whose worker then waits for [`Launched::begin`]. With `terminal`, the run gets a pty.
pub fn start_run(
    flags: &RunFlags,
    work: &Work,
    home: &Home,
    terminal: bool,
    broker: &dyn BrokerClient,
) -> anyhow::Result<Launched> {
    // The variable is only a hint for which request to send. The enforcer asks the kernel which run the caller is in.
    if std::env::var_os(RUN_VARIABLE).is_some() {
        return start_child(flags, work, home, terminal);
    }
    let mut sealed_launch = flags.seal(work, home, broker)?;
    sealed_launch.launch.terminal = terminal;
    Launched::top_level(sealed_launch, home, broker)
}

fn start_child(flags: &RunFlags, work: &Work, home: &Home, terminal: bool) -> anyhow::Result<Launched> {
    let (spawn, expected_tier, caller_env) = flags.for_child(work)?;
    let spawn = Spawn { terminal, ..spawn };
    let budget =
        WaitBudget { for_room: spawn.wait_for_room.unwrap_or(MAX_WAIT_FOR_ROOM), for_services: SILENCE_TIMEOUT };
    // Announce a wait once, but not under `spawn_agent`, which would take the notice for the child's output.
    let mut should_announce = spawn.call_id == 0;
    let on_error = |transient: &TransientError, _: &mut WaitBudget| {
        if should_announce && matches!(transient, TransientError::Full(_)) {
            should_announce = false;
            output::print_error(&format!("{transient}; waiting for up to {} s", budget.for_room.as_secs()));
        }
    };
    let launched = retry::until_started(budget, || Launched::child(&spawn, &caller_env, home), on_error)?;
    let tier = launched.sandbox.tier;
    ensure!(
        expected_tier.is_none_or(|expected| expected == tier),
        "a child has its parent's tier, which is {}",
        tier.name()
    );
    Ok(launched)
}
