//! Detects that the reader of standard output has gone, without waiting for the next write to fail.

use std::os::fd::AsFd as _;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// Completes when the other end of standard output is closed. Never completes if standard output is a file.
pub async fn stdout_closed() {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    // Use a plain thread, because a tokio runtime waits for its blocking tasks when it shuts down.
    let watcher = std::thread::Builder::new().name("hangup".into()).spawn(move || {
        let stdout = std::io::stdout();
        loop {
            // With an empty event mask, `poll` returns only on POLLERR or POLLHUP.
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
