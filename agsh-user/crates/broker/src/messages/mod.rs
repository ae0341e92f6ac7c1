//! Messages between users and their runs. Only text is passed, through the broker's own store, so nobody gains access
//! to another user's files or processes.

mod api;
mod inbox;
mod mailbox;

pub(crate) mod service;
