//! Writes, for git, the files under `.git` that could make it start a program later, outside the cage.
//!
//! The kernel lets only the worker's first thread write a vetted name. A seccomp filter stops the few calls
//! with which git writes one, and that thread does the write if the content is harmless. Every other call
//! goes on to the kernel's own checks. So the filter is no boundary: a caller that avoids it, or changes its
//! arguments meanwhile, is denied like any other.

mod allowlist;
mod config;
mod directory;
mod filter;
mod rebase;
mod url;
mod vetter;

use std::sync::Arc;

use nix::errno::Errno;

use self::filter::Request;
pub use self::filter::add_stops;
use self::vetter::Vetter;
use super::Rules;
use crate::sys::notify::{Answer, Listener};

/// What the first thread needs in order to vet.
pub struct Desk {
    listener: Listener,
    vetter: Vetter,
}

impl Desk {
    /// `listener` is that of a filter with [`add_stops`].
    pub fn new(listener: Listener, rules: Arc<Rules>) -> Self {
        Self { listener, vetter: Vetter::new(rules) }
    }

    /// Returns only if the listener breaks.
    pub fn serve(mut self) {
        loop {
            match self.listener.receive() {
                Ok(call) => {
                    let answer = Request::of(&call).and_then(|request| self.vetter.consider(call.thread, &request));
                    self.listener.answer(&call, answer.unwrap_or(Answer::Continue));
                }
                Err(Errno::ENOENT | Errno::EINTR) => {}
                Err(_) => return,
            }
        }
    }
}
