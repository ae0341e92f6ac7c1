//! Lets the kernel's events gather for a moment, since a batch costs as much as dozens of events.
//!
//! The first event after a quiet time is sent at once. So is any event that someone waits for.

use std::os::fd::{AsFd as _, BorrowedFd};
use std::time::{Duration, Instant};

use agsh_common::run::Share;
use agsh_sys::ring::Ring;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

/// The longest that an event is held back.
const DELAY: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Pacing {
    /// Readable each time that a hook asks for a wake-up. The ring buffer's own descriptor stays readable for as long
    /// as it has an event. Without this, nothing is held back.
    wake_ups: Option<Epoll>,
    last_sent: Option<Instant>,
}

impl Pacing {
    pub(crate) fn of(ring: &Ring) -> Self {
        let on_edge = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0);
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).ok();
        Self { wake_ups: epoll.filter(|epoll| epoll.add(ring, on_edge).is_ok()), last_sent: None }
    }

    /// If events are being held back, returns for how much longer, and the descriptor that ends the wait early.
    pub(crate) fn pause(&self, ring: &Ring) -> Option<(Duration, BorrowedFd<'_>)> {
        let wake_ups = self.wake_ups.as_ref()?;
        let left = DELAY.checked_sub(self.last_sent?.elapsed())?;
        // This comes before the look at the ring buffer, so that no wake-up falls in between.
        let _ = wake_ups.wait(&mut [EpollEvent::empty()], EpollTimeout::ZERO);
        (ring.end() - ring.start() < Share::WAKE_BYTES / 2).then(|| (left, wake_ups.0.as_fd()))
    }

    pub(crate) fn note_sent(&mut self) {
        self.last_sent = Some(Instant::now());
    }
}
