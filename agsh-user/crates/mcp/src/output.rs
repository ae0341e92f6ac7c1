//! Writes messages to the client, and never blocks the runtime on one that does not read.
//!
//! A message is written at once as far as the kernel takes it without waiting. A thread writes the rest, and all that
//! comes until it has caught up.

use std::fs::File;
use std::io::{self, Write as _};
use std::os::fd::{AsFd as _, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use agsh_sys::socket;
use rmcp::model::ServerJsonRpcMessage;
use tokio::sync::mpsc;

use crate::limiter::RequestPermit;

/// Room for the reply to most calls.
const USUAL_BYTES: usize = 16 << 10;

pub(crate) struct Output {
    file: Arc<File>,
    /// What is left to write, each with the permit that its request holds until then.
    queue: mpsc::UnboundedSender<(Vec<u8>, RequestPermit)>,
    unwritten: Arc<AtomicUsize>,
}

impl Output {
    pub(crate) fn start(fd: OwnedFd) -> io::Result<Self> {
        let (queue, mut waiting) = mpsc::unbounded_channel();
        let output = Self { file: Arc::new(fd.into()), queue, unwritten: Arc::default() };
        let (file, unwritten) = (Arc::clone(&output.file), Arc::clone(&output.unwritten));
        std::thread::Builder::new().name("mcp-output".into()).spawn(move || {
            while let Some((rest, _permit)) = waiting.blocking_recv() {
                if let Err(cause) = (&*file).write_all(&rest) {
                    if cause.kind() != io::ErrorKind::BrokenPipe {
                        tracing::warn!("cannot write to the client: {cause}");
                    }
                    return;
                }
                unwritten.fetch_sub(1, Ordering::Release);
            }
        })?;
        Ok(output)
    }

    /// Completes when a write has failed, after which nothing can be sent.
    pub(crate) fn failed(&self) -> impl Future<Output = ()> + use<> {
        let queue = self.queue.clone();
        async move { queue.closed().await }
    }

    pub(crate) fn send(&mut self, message: &ServerJsonRpcMessage, permit: RequestPermit) -> io::Result<()> {
        let mut line = Vec::with_capacity(USUAL_BYTES);
        serde_json::to_writer(&mut line, message)?;
        line.push(b'\n');
        if self.unwritten.load(Ordering::Acquire) == 0 {
            // After any failure the thread tries again, and reports it.
            line.drain(..socket::write_without_waiting(self.file.as_fd(), &line).unwrap_or(0));
        }
        if !line.is_empty() {
            line.shrink_to_fit();
            self.unwritten.fetch_add(1, Ordering::Relaxed);
            self.queue.send((line, permit)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
        Ok(())
    }
}
