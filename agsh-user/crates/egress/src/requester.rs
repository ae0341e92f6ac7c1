//! Remembers who a lookup or a request is for, so that its event can say so.
//!
//! The value is local to the task that serves a connection or a verb call, and is inherited by the run's tasks that it
//! spawns. The code in between need not pass it on.

use agsh_api::proto::Process;
use agsh_api::proto::event::Kind;
use agsh_common::marks::Marks;

tokio::task_local! {
    static CURRENT: Requester;
}

/// The fields are those of the event `HttpRequest`.
#[derive(Clone, Default)]
pub struct Requester {
    pub process: Option<Process>,
    pub call_id: u64,
    pub command_pid: u32,
    /// The origin of the kernel's events for the process, if that is known.
    pub origin: Option<u32>,
    /// What sets the process's rights apart from the run's.
    pub marks: Marks,
}

impl Requester {
    pub fn current() -> Self {
        CURRENT.try_with(Self::clone).unwrap_or_default()
    }

    /// Runs `work` on behalf of this requester.
    pub fn during<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }

    pub(crate) fn name_in(self, kind: &mut Kind) {
        let (process, call_id, command_pid) = match kind {
            Kind::HttpRequest(event) => (&mut event.process, &mut event.call_id, &mut event.command_pid),
            Kind::NameLookup(event) => (&mut event.process, &mut event.call_id, &mut event.command_pid),
            _ => return,
        };
        *process = self.process;
        *call_id = self.call_id;
        *command_pid = self.command_pid;
    }
}
