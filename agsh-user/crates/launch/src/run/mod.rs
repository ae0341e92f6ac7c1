//! `agsh run`

pub(crate) mod client;
pub(crate) mod environment;
pub mod foreground;
pub(crate) mod history;
pub(crate) mod prepare;
pub(crate) mod proxy;
pub(crate) mod retry;
pub(crate) mod terminal;
pub(crate) mod work;
