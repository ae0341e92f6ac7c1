//! Notices that nobody reads standard output any more, without waiting for the next write to fail.

use std::os::fd::AsFd as _;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// Completes once the other end of standard output is closed. For a file, that is never.
pub async fn stdout_closed() {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    // A thread of its own, since a runtime waits for its blocking tasks when it shuts down.
    let watcher = std::thread::Builder::new().name("hangup".into()).spawn(move || {
        let stdout = std::io::stdout();
        loop {
            // With no events asked for, only an error or a hang-up ends the wait.
            match poll(&mut [PollFd::new(stdout.as_fd(), PollFlags::empty())], PollTimeout::NONE) {
                Err(Errno::EINTR) => {}
                Err(_) => return,
                Ok(_) => break,
            }
        }
        let _ = sender.send(());
    });
    if watcher.is_err() || receiver.await.is_err() {
        std::future::pending::<()>().await;
    }
}
