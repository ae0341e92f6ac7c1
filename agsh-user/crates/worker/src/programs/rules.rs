//! Decides on a command before it starts, and marks its process.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use agsh_base::sync::lock;
use agsh_common::marks::Marks;
use agsh_credentials::names::is_credential_name;
use agsh_ipc::rules::Rules;
use agsh_ipc::run::Tier;
use agsh_policy::{self as policy, Invocation, ProgramRule, Ruling};
use agsh_sys::process;
use nix::unistd::{Pid, gettid};

use super::gate::{self, Gate, Held};

pub(crate) struct Programs {
    pub gate: Gate,
    rules: Arc<Rules>,
    tier: Tier,
    /// As in [`agsh_sandbox::WorkerHandles::watches_programs`].
    pub(super) is_required: bool,
    /// The marks for the programs that the worker itself is starting, by the tag of each one's `execve`. The memory of
    /// such a process cannot be read.
    starting: Mutex<BTreeMap<u64, Marks>>,
}

/// Leave for the worker to start a command. It ends when it is dropped.
pub(crate) struct Admission<'a> {
    programs: &'a Programs,
    pub tag: u64,
    pub drops_secrets: bool,
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        if let Some(unused) = lock(&self.programs.starting).remove(&self.tag) {
            self.programs.gate.note_use(unused.serial(), None);
        }
    }
}

impl Programs {
    pub(crate) fn new(rules: Arc<Rules>, tier: Tier, is_required: bool) -> Self {
        Self { gate: Gate::default(), rules, tier, is_required, starting: Mutex::default() }
    }

    /// Whether `variable`, which has the form `NAME=value`, is one that `drop = ["secrets"]` takes away.
    pub(crate) fn is_secret(variable: &[u8]) -> bool {
        let name = variable.split(|&byte| byte == b'=').next().unwrap_or_default();
        is_credential_name(&String::from_utf8_lossy(name))
    }

    pub(super) fn has_work(&self) -> bool {
        !self.rules.programs.is_empty() || self.gate.has_tickets()
    }

    pub(super) fn rule_on(&self, command: &Invocation<'_>) -> Ruling {
        ProgramRule::rule_on(&self.rules.programs, command)
    }

    /// Whether the command is held back, or would use up an approval.
    pub(super) fn needs_approval(&self, command: &Invocation<'_>, ruling: Ruling) -> bool {
        ruling.gate.is_some()
            || (self.gate.has_tickets() && self.gate.has_ticket_for(&gate::words(command.program, command.argv)))
    }

    /// Returns the command's serial number if it may start at once, and otherwise how to hold it. `process` is `None` if
    /// the worker starts it.
    pub(super) fn decide(&self, command: &Invocation<'_>, ruling: Ruling, process: Option<Pid>) -> Result<u32, Held> {
        if ruling.gate.is_none() && !self.gate.has_tickets() {
            return Ok(0);
        }
        let argv = gate::words(command.program, command.argv);
        let is_refused = matches!(ruling.gate, Some((policy::Gate::Refuse, _)));
        let serial = process.and_then(|process| self.marks_of(process)).map_or(0, Marks::serial);
        let ticket = if is_refused { None } else { self.gate.take_ticket(&argv, process, serial) };
        match (ticket, ruling.gate) {
            (None, Some((_, rule))) => Err(Held {
                argv,
                rule,
                is_refused,
                starter: process.unwrap_or_else(gettid),
                is_by_worker: process.is_none(),
            }),
            _ => Ok(ticket.unwrap_or(0)),
        }
    }

    /// Decides on a command that the worker is about to start, and waits for a person if need be, for as long as
    /// `is_wanted` holds. The error cites the rule that keeps it from starting.
    pub(crate) fn admit(
        &self,
        command: &Invocation<'_>,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Admission<'_>, String> {
        let tag = getrandom::u64().map_err(|error| error.to_string())?;
        let ruling = self.rule_on(command);
        let serial = self.decide(command, ruling, None).or_else(|held| {
            let rule = self.rules.programs.get(held.rule).map(ProgramRule::cite).unwrap_or_default();
            self.gate.hold(held, is_wanted).ok_or(rule)
        })?;
        lock(&self.starting).insert(tag, Marks::new(ruling.layers, serial));
        Ok(Admission { programs: self, tag, drops_secrets: ruling.drops_secrets })
    }

    /// If `tag` is that of an [`Admission`], returns its marks.
    pub(super) fn take_admitted(&self, tag: u64) -> Option<Marks> {
        lock(&self.starting).remove(&tag)
    }

    fn marks_of(&self, process: Pid) -> Option<Marks> {
        if self.tier != Tier::Bpf {
            return None;
        }
        process::swap_lock_limit(process, None).ok().map(Marks::of_limit)
    }

    /// Adds `marks` to those of a process that waits in `execve`. Returns whether it may go on.
    pub(super) fn mark(&self, process: Pid, marks: Marks) -> bool {
        let add = || {
            let old = self.marks_of(process)?;
            let serial = if marks.serial() == 0 { old.serial() } else { marks.serial() };
            process::swap_lock_limit(process, Some(Marks::new(old.programs() | marks.programs(), serial).limit())).ok()
        };
        let is_marked = marks == Marks::default() || self.tier != Tier::Bpf || add().is_some();
        self.gate.note_use(marks.serial(), is_marked.then_some(process));
        is_marked
    }
}
