//! Chat: runs the agent loop for a user's conversation, and reports its progress as AG-UI events.

pub(crate) mod ag_ui;
pub(crate) mod parked;
pub(crate) mod turn;
