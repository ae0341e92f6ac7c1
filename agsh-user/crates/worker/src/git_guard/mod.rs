//! Makes, for git, the changes that the guards keep from the run: to git's settings, and to guarded files that it checks out.
//!
//! The kernel lets only the worker's first thread change a vetted name. A seccomp filter stops the few calls
//! with which git changes one, and that thread makes the change if it is harmless. Every other call
//! goes on to the kernel's own checks. So the filter is no boundary: a caller that avoids it, or changes its
//! arguments meanwhile, is denied like any other.

mod allowlist;
mod checker;
mod checkout;
mod covered;
mod directory;
mod journal;
mod pointers;
mod rebase;
mod remotes;
mod request;
mod server;
mod settings;
mod trust;
mod url;
mod view;

pub(crate) use crate::git_guard::server::NotifyServer;
