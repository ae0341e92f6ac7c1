//! The transport to a local server: lines of JSON over the pipes of a program in the server's sandbox.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agsh_base::sync::lock;
use agsh_base::text;
use bytes::{Buf as _, BytesMut};
use serde_json::Value;
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;

use crate::error::ToolError;
use crate::messages::Allowance;

const CHUNK_BYTES: usize = 64 << 10;
/// How much may still be queued when a further message is.
const MAX_UNREAD_BYTES: usize = 1 << 20;
/// How much of the end of a server's standard error is kept, to explain a failure.
const KEPT_ERROR_BYTES: usize = 600;
/// The pause after each read of standard error. It slows a server that floods it, and spares the broker.
const ERROR_PAUSE: Duration = Duration::from_millis(5);
/// How long a failure waits for the rest of standard error.
const LAST_WORDS_TIMEOUT: Duration = Duration::from_millis(200);

/// Every method is cancel-safe, since what is half sent or half read stays here.
pub(crate) struct Stdio {
    input: pipe::Sender,
    output: pipe::Receiver,
    unsent: BytesMut,
    received: BytesMut,
    /// How much of `received` is known to have no line break.
    searched: usize,
    errors: Arc<Mutex<String>>,
    error_reader: JoinHandle<()>,
    /// Closing this kills the server and all that it has started.
    _lifeline: OwnedFd,
}

impl Stdio {
    /// `fds` are those of the worker's reply to `StartServer`.
    pub(crate) fn new(fds: Vec<OwnedFd>) -> Result<Self, ToolError> {
        let [input, output, errors, lifeline] =
            fds.try_into().map_err(|_| ToolError::broken("its worker passed no pipes"))?;
        let error_pipe = pipe::Receiver::from_owned_fd(errors).map_err(ToolError::broken)?;
        let errors = Arc::default();
        Ok(Self {
            input: pipe::Sender::from_owned_fd(input).map_err(ToolError::broken)?,
            output: pipe::Receiver::from_owned_fd(output).map_err(ToolError::broken)?,
            unsent: BytesMut::new(),
            received: BytesMut::new(),
            searched: 0,
            error_reader: tokio::spawn(keep_end(error_pipe, Arc::clone(&errors))),
            errors,
            _lifeline: lifeline,
        })
    }

    /// Queues a message. It is written while [`Self::receive`] waits, since a server may not read until it has written.
    pub(crate) fn send(&mut self, message: &Value) -> Result<(), ToolError> {
        if self.unsent.len() > MAX_UNREAD_BYTES {
            return Err(ToolError::broken("it does not read its input"));
        }
        self.unsent.extend_from_slice(format!("{message}\n").as_bytes());
        Ok(())
    }

    pub(crate) async fn flush(&mut self) -> Result<(), ToolError> {
        self.input.write_all_buf(&mut self.unsent).await.map_err(|_| exited())
    }

    pub(crate) async fn receive(&mut self, allowance: &mut Allowance) -> Result<Value, ToolError> {
        loop {
            if let Some(end) = self.received[self.searched..].iter().position(|&byte| byte == b'\n') {
                let line = self.received.split_to(std::mem::take(&mut self.searched) + end + 1);
                return allowance.take_message(&line);
            }
            self.searched = self.received.len();
            self.received.reserve(CHUNK_BYTES);
            tokio::select! {
                read = self.output.read_buf(&mut self.received) => match read {
                    Ok(bytes @ 1..) => allowance.take_bytes(bytes)?,
                    _ => return Err(exited()),
                },
                written = self.input.write_buf(&mut self.unsent), if self.unsent.has_remaining() => {
                    written.map_err(|_| exited())?;
                }
            }
        }
    }

    /// Returns the end of what the server has written to its standard error.
    pub(crate) async fn last_words(mut self) -> String {
        let _ = tokio::time::timeout(LAST_WORDS_TIMEOUT, &mut self.error_reader).await;
        lock(&self.errors).trim().into()
    }
}

fn exited() -> ToolError {
    ToolError::broken("it exited")
}

async fn keep_end(mut pipe: pipe::Receiver, kept: Arc<Mutex<String>>) {
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    while pipe.read_buf(&mut chunk).await.is_ok_and(|bytes| bytes > 0) {
        {
            let mut kept = lock(&kept);
            kept.push_str(&text::from_bytes(&chunk[chunk.len().saturating_sub(KEPT_ERROR_BYTES)..]));
            text::keep_end(&mut kept, KEPT_ERROR_BYTES);
        }
        chunk.clear();
        tokio::time::sleep(ERROR_PAUSE).await;
    }
}
