//! Messages between users' runs, and to and from the users themselves. Only text passes, through the broker's
//! own store, so nobody gains access to anything of another's.

mod api;
mod inbox;
mod mailbox;

pub(crate) mod service;
mod store;
