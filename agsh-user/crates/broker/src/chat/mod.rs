//! Chat: who may start one, and as which identity its work is done. A chat token lets its holder send messages, and
//! gives the run no rights.

pub(crate) mod api;
pub(crate) mod service;
