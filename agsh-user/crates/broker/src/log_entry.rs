//! Building blocks for what the broker appends to the log.

use agsh_api::proto::Event;
use agsh_api::proto::event::Kind;
use agsh_audit::Mark;

/// What is logged in one transaction.
#[derive(Default)]
pub(crate) struct LogEntry {
    pub events: Vec<Event>,
    pub marks: Vec<Mark>,
}

/// An event that concerns a user and no run.
pub(crate) fn user_event(uid: u32, kind: Kind) -> Event {
    Event { uid, kind: Some(kind), ..Event::default() }
}
