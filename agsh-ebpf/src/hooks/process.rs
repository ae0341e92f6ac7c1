//! Hooks for operations on another process. A run may act on its own processes, except for its worker.

use agsh_common::event::{Action, Cause};
use agsh_common::marks::Marks;
use aya_ebpf::EbpfContext as _;
use aya_ebpf::macros::lsm;
use aya_ebpf::programs::LsmContext;

use super::path::is_vetting;
use crate::actor;
use crate::kernel::{Task, argument, argument_is_null, peek};
use crate::marks::{self, RLIMIT_LOCKS};
use crate::report::Report;
use crate::sandbox::{Sandbox, Verdict, confined};

#[inline(always)]
fn reach(sandbox: Sandbox, action: Action, target: u64) -> Verdict {
    let target = Task(target);
    let pid = target.tgid();
    if target.run() == sandbox.run && (pid != sandbox.worker() || pid == Task::current().tgid()) {
        return Verdict::ALLOW;
    }
    Report::new(sandbox, action, target.reported_tgid()).decide(Verdict::EPERM)
}

/// Denies control over a process that has rights which `tracer` lacks.
#[inline(always)]
fn control(sandbox: Sandbox, tracer: Task, target: Task) -> Verdict {
    let (own, other) = (marks::of(tracer), marks::of(target));
    let gains_nothing =
        own.programs() & !other.programs() == 0 && (other.serial() == 0 || other.serial() == own.serial());
    if gains_nothing || tracer.tgid() == sandbox.worker() {
        return Verdict::ALLOW;
    }
    Report::new(sandbox, Action::Trace, target.reported_tgid()).because(Cause::Unrestricted).decide(Verdict::EPERM)
}

/// Lets only the worker change the limit that holds the marks of `target`.
#[inline(always)]
fn mark(sandbox: Sandbox, target: Task, hard_limit: u64) -> Verdict {
    if hard_limit == target.process().hard_limit(RLIMIT_LOCKS) {
        return Verdict::ALLOW;
    }
    if Task::current().tgid() != sandbox.worker() {
        return Report::new(sandbox, Action::ChangeMarks, target.reported_tgid()).decide(Verdict::EPERM);
    }
    let serial = Marks::of_limit(hard_limit).serial();
    if serial != marks::of(target).serial() {
        marks::note_command(sandbox.run, serial, target);
    }
    Verdict::ALLOW
}

#[lsm(hook = "task_kill")]
pub fn task_kill(context: LsmContext) -> i32 {
    confined(|sandbox| {
        // If credentials are passed, the kernel is sending the signal on behalf of another task, perhaps from an
        // interrupt, so the current task is not the sender.
        if !argument_is_null(&context, 3) {
            return Verdict::ALLOW;
        }
        reach(sandbox, Action::Signal, argument(&context, 0))
    })
}

/// This hook also covers `/proc/PID/{mem,fd,root,environ}`, `process_vm_readv` and `pidfd_getfd`.
#[lsm(hook = "ptrace_access_check")]
pub fn ptrace_access_check(context: LsmContext) -> i32 {
    confined(|sandbox| {
        let mut verdict = reach(sandbox, Action::Trace, argument(&context, 0));
        let is_vetting = is_vetting(sandbox);
        if verdict == Verdict::ALLOW && !is_vetting {
            verdict = control(sandbox, Task::current(), Task(argument(&context, 0)));
        }
        if verdict == Verdict::ALLOW && is_vetting {
            // Read like this, the argument is a scalar, which a global function can take.
            actor::note_vetted_process(sandbox.run, peek(context.as_ptr() as u64), sandbox.worker());
        }
        verdict
    })
}

#[lsm(hook = "ptrace_traceme")]
pub fn ptrace_traceme(context: LsmContext) -> i32 {
    confined(|sandbox| match reach(sandbox, Action::Trace, argument(&context, 0)) {
        Verdict::ALLOW => control(sandbox, Task(argument(&context, 0)), Task::current()),
        denial => denial,
    })
}

#[lsm(hook = "task_setrlimit")]
pub fn task_setrlimit(context: LsmContext) -> i32 {
    confined(|sandbox| match reach(sandbox, Action::Schedule, argument(&context, 0)) {
        Verdict::ALLOW if argument(&context, 1) as u32 == RLIMIT_LOCKS => {
            mark(sandbox, Task(argument(&context, 0)), peek(argument(&context, 2) + 8))
        }
        verdict => verdict,
    })
}

#[lsm(hook = "task_setnice")]
pub fn task_setnice(context: LsmContext) -> i32 {
    confined(|sandbox| reach(sandbox, Action::Schedule, argument(&context, 0)))
}

#[lsm(hook = "task_setioprio")]
pub fn task_setioprio(context: LsmContext) -> i32 {
    confined(|sandbox| reach(sandbox, Action::Schedule, argument(&context, 0)))
}

#[lsm(hook = "task_setscheduler")]
pub fn task_setscheduler(context: LsmContext) -> i32 {
    confined(|sandbox| reach(sandbox, Action::Schedule, argument(&context, 0)))
}
