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
pub use self::filter::compile as compile_filter;
use self::vetter::Vetter;
use super::Rules;
use crate::enforcer::messages::Tier;
use crate::error::{Doing as _, Result};
use crate::sys::notify::{Answer, Listener};
use crate::sys::seccomp::Filter;

/// What the first thread needs in order to vet.
pub struct Desk {
    listener: Listener,
    vetter: Vetter,
}

impl Desk {
    /// Sends the calls of this thread, and of all that come from it, to a desk, if the run has use for one.
    pub fn open(rules: &Arc<Rules>, tier: Tier, filter: &Filter) -> Result<Option<Self>> {
        if tier != Tier::Bpf || !rules.has_vetted {
            return Ok(None);
        }
        let vetter = Vetter::new(Arc::clone(rules));
        match Listener::install(filter) {
            // A process can have one listener, and a container manager has taken it. Vetted writes are denied.
            Err(Errno::EBUSY) => Ok(None),
            listener => Ok(Some(Self { listener: listener.doing("install the filter for git's writes")?, vetter })),
        }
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
