//! Whether a signature on the log is due or in progress.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::{Mutex, Notify};

#[derive(Default)]
pub(crate) struct Signing {
    /// Held from reading the head until its signature is logged.
    pub in_progress: Mutex<()>,
    /// Set from a run's end until a signature is begun that covers it.
    pub is_due: AtomicBool,
    pub wake: Notify,
}

impl Signing {
    pub(crate) fn note_run_end(&self) {
        self.is_due.store(true, Ordering::Relaxed);
        self.wake.notify_one();
    }
}
