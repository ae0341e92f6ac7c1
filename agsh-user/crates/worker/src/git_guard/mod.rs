//! Performs, on git's behalf, the writes that the guards deny to the run: changes to git's settings, and checkouts of
//! guarded files.
//!
//! The kernel lets only the worker's main thread change a vetted path. A seccomp filter stops the few system calls with
//! which git changes such paths, and the main thread makes the change itself if it is harmless. All other calls
//! continue to the kernel's own checks. The filter is therefore not a security boundary: a process that evades it, or
//! changes a call's arguments after the check, is denied by the kernel as usual.

mod allowlist;
mod checker;
mod checkout;
mod covered;
mod directory;
mod journal;
mod pointers;
mod rebase;
mod recognize;

mod remotes;
mod request;
mod server;
mod settings;
mod trust;
mod url;
mod view;

pub(crate) use crate::git_guard::server::NotifyServer;
