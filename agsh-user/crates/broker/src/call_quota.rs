//! Decides whether a run may make another call, by its current usage against its limits and then by its budget.

use agsh_sys::usage::Usage;
use agsh_verbs::Refusal;

use crate::run::Run;
use crate::usage_source::UsageSource;

/// The share of its memory limit at which a run counts as full. The kernel kills a process before the cgroup quite
/// reaches the limit.
const FULL_PERCENT: u128 = 95;

/// Charges one call to the run's budget, or refuses it. A verb that `is_allowed_at_limit` skips the check of memory and
/// processes.
pub(crate) async fn charge_call(run: &Run, verb: &str, is_allowed_at_limit: bool) -> Result<(), Box<Refusal>> {
    let refuse = |rule: String, why: String| {
        Box::new(Refusal { action: "quota".into(), ..Refusal::ungrantable("call", "call", verb.into(), &rule, &why) })
    };
    if !is_allowed_at_limit && let Some((rule, state)) = reached_limit(run).await {
        let why = format!("{state} ({rule}). End something with kill_process, or wait until it ends.");
        return Err(refuse(rule, why));
    }
    run.context.calls.charge(1).map_err(|limit| {
        let rule = format!("budget.calls = {limit}");
        let why = format!(
            "the run has used up its calls ({rule}). No later call will be taken; stop, and say what is left to do."
        );
        refuse(rule, why)
    })
}

/// If the run has reached a limit, returns that rule and a description of the usage.
async fn reached_limit(run: &Run) -> Option<(String, String)> {
    let evaluator = run.context.evaluator();
    let limits = &evaluator.sealed().limits;
    if limits.memory.is_none() && limits.processes.is_none() {
        return None;
    }
    let Some(Usage { memory, tasks, .. }) = run.usage.read(limits) else {
        return Some(("limits".into(), "what the run uses cannot be read, so it is taken to be at its limits".into()));
    };
    if let Some(limit) = limits.memory
        && let Some(memory) = memory_if_full(run, memory, limit).await
    {
        let rule = format!("limits.memory = \"{}MiB\"", limit >> 20);
        return Some((rule, format!("the run holds {} MiB of memory", memory >> 20)));
    }
    let limit = limits.processes.filter(|&limit| tasks >= limit)?;
    Some((format!("limits.processes = {limit}"), format!("the run has {tasks} processes and threads")))
}

/// Returns how much memory the run holds, if that fills `limit`. `measured` is the figure of its [`UsageSource`].
async fn memory_if_full(run: &Run, measured: u64, limit: u64) -> Option<u64> {
    let is_full = |memory: &u64| u128::from(*memory) * 100 >= u128::from(limit) * FULL_PERCENT;
    let mut memory = measured;
    if is_full(&measured) && matches!(run.usage, UsageSource::Descendants(_)) {
        // Counting a shared page once takes permission to ptrace the processes, which only the worker has.
        memory = run.context.measure_memory().await.unwrap_or(measured);
    }
    Some(memory).filter(is_full)
}
