//! A thread of the caller's that works for a run until that run ends.

use std::thread::JoinHandle;

use anyhow::Context as _;
use nix::sys::signal::{SigSet, SigmaskHow, Signal};

type Stop = Box<dyn FnOnce() + Send + Sync>;

/// Dropping it tells the thread to stop, and waits until it has.
pub struct Companion {
    running: Option<(Stop, JoinHandle<()>)>,
}

impl Companion {
    /// Runs `work` on a new thread. `stop` must make it return soon.
    pub fn start(
        work: impl FnOnce() + Send + 'static,
        stop: impl FnOnce() + Send + Sync + 'static,
    ) -> anyhow::Result<Self> {
        // The new thread inherits this mask. It must not receive the signals that the caller forwards to the run.
        let mut blocked = SigSet::all();
        blocked.remove(Signal::SIGCHLD);
        let mask = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let thread = std::thread::Builder::new().spawn(work);
        mask.thread_set_mask()?;
        Ok(Self { running: Some((Box::new(stop), thread.context("cannot start a thread")?)) })
    }
}

impl Drop for Companion {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            stop();
            let _ = thread.join();
        }
    }
}
