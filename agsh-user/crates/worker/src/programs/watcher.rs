//! Answers each `execve` that the seccomp filter has stopped.

use std::sync::Arc;

use agsh_common::marks::Marks;
use agsh_policy::Invocation;
use agsh_sys::notify::{Answer, Call, Listener};
use nix::errno::Errno;

use super::arguments::Exec;
use super::gate::Held;
use super::rules::Programs;
use crate::commands::Announcer;

#[derive(Clone)]
pub(crate) struct ExecWatcher {
    pub programs: Arc<Programs>,
    pub listener: Arc<Listener>,
    pub announcer: Arc<Announcer>,
}

impl ExecWatcher {
    pub(crate) fn on_exec(&self, call: Call) {
        let programs = &self.programs;
        if let Some(marks) = programs.take_admitted(call.arguments[3]) {
            return self.finish(call, Some(marks));
        }
        if !programs.has_work() {
            return self.finish(call, Some(Marks::default()));
        }
        let Some(exec) = Exec::read(&call) else {
            return self.finish(call, (!programs.is_required).then(Marks::default));
        };
        let command =
            Invocation { program: &exec.program, argv: &exec.argv, variables: &exec.variables, cwd: &|| exec.cwd() };
        let ruling = programs.rule_on(&command);
        if programs.needs_approval(&command, ruling) && exec.is_missing() {
            return self.listener.answer(&call, Answer::Return(Err(Errno::ENOENT)));
        }
        let decision = programs.decide(&command, ruling, Some(call.thread));
        if ruling.drops_secrets && !exec.remove_variables(Programs::is_secret) {
            programs.gate.note_use(decision.unwrap_or(0), None);
            return self.finish(call, None);
        }
        match decision {
            Ok(serial) => self.finish(call, Some(Marks::new(ruling.layers, serial))),
            Err(held) => self.hold(call, held, ruling.layers),
        }
    }

    fn hold(&self, call: Call, held: Held, layers: u8) {
        let watcher = self.clone();
        let wait = move || {
            let is_waiting = || watcher.listener.is_waiting(&call);
            match watcher.programs.gate.hold(held, &is_waiting) {
                Some(serial) if !is_waiting() => watcher.programs.gate.note_use(serial, None),
                serial => watcher.finish(call, serial.map(|serial| Marks::new(layers, serial))),
            }
        };
        if std::thread::Builder::new().spawn(wait).is_err() {
            self.finish(call, None);
        }
    }

    /// Lets the call go on with these marks, or fails it if there are none.
    fn finish(&self, call: Call, marks: Option<Marks>) {
        if !marks.is_some_and(|marks| self.programs.mark(call.thread, marks)) {
            self.listener.answer(&call, Answer::Return(Err(Errno::EPERM)));
        } else if call.number == libc::SYS_execve {
            self.announcer.on_execve(call);
        } else {
            self.listener.answer(&call, Answer::Continue);
        }
    }
}
