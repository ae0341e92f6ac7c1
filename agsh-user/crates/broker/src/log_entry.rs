//! Building blocks for what the broker appends to the log.

use agsh_api::proto::Event;
use agsh_api::proto::event::Kind;
use agsh_audit::Mark;

/// The events and marks that are committed in one transaction.
#[derive(Default)]
pub(crate) struct LogEntry {
    pub events: Vec<Event>,
    pub marks: Vec<Mark>,
}

/// Builds an event that belongs to a user and to no run.
pub(crate) fn user_event(uid: u32, kind: Kind) -> Event {
    Event { uid, kind: Some(kind), ..Event::default() }
}
