//! Makes, for git, the changes that the guards keep from the run: to git's settings, and to guarded files that it checks out.
//!
//! The kernel lets only the worker's first thread change a vetted name. A seccomp filter stops the few calls
//! with which git changes one, and that thread makes the change if it is harmless. Every other call
//! goes on to the kernel's own checks. So the filter is no boundary: a caller that avoids it, or changes its
//! arguments meanwhile, is denied like any other.

mod allowlist;
mod checkout;
mod covered;
mod directory;
mod filter;
mod journal;
mod pointers;
mod rebase;
mod remotes;
mod settings;
mod trust;
mod url;
mod vetter;
mod view;

use std::os::fd::{AsFd as _, OwnedFd};
use std::sync::Arc;

use nix::errno::Errno;

pub use self::covered::Covered;
pub use self::filter::add_stops;
use self::filter::{CHECKOUT_FD, Request};
use self::vetter::Vetter;
use self::view::View;
use super::Rules;
use crate::sys;
use crate::sys::notify::{Answer, Listener};

/// What the first thread needs in order to vet.
pub struct Desk {
    listener: Listener,
    vetter: Vetter,
    /// Keeps [`CHECKOUT_FD`] from being given to a file that this thread would then close.
    _reserved: Option<OwnedFd>,
}

impl Desk {
    /// `listener` is that of a filter with [`add_stops`].
    pub fn new(listener: Listener, rules: Arc<Rules>, unmounted_root: Option<OwnedFd>, covered: Vec<Covered>) -> Self {
        let reserved = sys::command::duplicate_from(std::io::stdin().as_fd(), CHECKOUT_FD).ok();
        Self { listener, vetter: Vetter::new(View::new(rules, unmounted_root), covered), _reserved: reserved }
    }

    /// Returns only if the listener breaks.
    pub fn serve(mut self) {
        loop {
            match self.listener.receive() {
                Ok(call) => {
                    let answer = Request::of(&call).and_then(|request| self.vetter.consider(call.thread, request));
                    self.listener.answer(&call, answer.unwrap_or(Answer::Continue));
                }
                Err(Errno::ENOENT | Errno::EINTR) => {}
                Err(_) => return,
            }
        }
    }
}
