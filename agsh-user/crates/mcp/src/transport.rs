//! An rmcp transport over a pair of pipes. It tracks unanswered requests, to apply backpressure and to answer all of
//! them before it shuts down.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;

use rmcp::model::{ClientJsonRpcMessage, ClientNotification, JsonRpcMessage, RequestId, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use rmcp::{ErrorData, RoleServer};
use tokio::io::BufReader;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::input::Input;
use crate::limiter::{RequestLimiter, RequestPermit};
use crate::lines::{self, Line};
use crate::output::Output;

pub(crate) struct PipeTransport {
    lines: mpsc::Receiver<(Line, usize)>,
    /// A line that is waiting for a permit, with its size. No further line is taken until it gets one.
    next: Option<(Line, usize)>,
    pub output: Output,
    limiter: RequestLimiter,
    open_requests: HashMap<RequestId, RequestPermit>,
    pub input_ended: CancellationToken,
}

impl PipeTransport {
    pub(crate) fn start(input: OwnedFd, output: OwnedFd) -> io::Result<Self> {
        let (read, lines) = mpsc::channel(1);
        let input_ended = CancellationToken::new();
        let reading = input_ended.clone().drop_guard();
        let input = Input::new(input)?;
        tokio::spawn(async move {
            let _reading = reading;
            if let Err(cause) = read_messages(input, &read).await {
                tracing::warn!("cannot read from the client: {cause}");
            }
        });
        Ok(Self {
            lines,
            output: Output::start(output)?,
            next: None,
            limiter: RequestLimiter::default(),
            open_requests: HashMap::new(),
            input_ended,
        })
    }

    /// Updates the open requests for an incoming line, and replies to an invalid one. Returns the message if rmcp
    /// should handle it.
    fn track_message(&mut self, line: Line, permit: RequestPermit) -> Option<ClientJsonRpcMessage> {
        let message = match line {
            Line::Message(message) => *message,
            Line::Refused(error, id) => {
                let _ = self.output.send(&JsonRpcMessage::error(error, id), permit);
                return None;
            }
            Line::Ignored => return None,
        };
        match &message {
            JsonRpcMessage::Request(request) if self.open_requests.contains_key(&request.id) => {
                let error = ErrorData::invalid_request("a request with this id is still open", None);
                return self.track_message(Line::Refused(error, Some(request.id.clone())), permit);
            }
            JsonRpcMessage::Request(request) => {
                self.open_requests.insert(request.id.clone(), permit);
            }
            JsonRpcMessage::Notification(notification) => {
                if let ClientNotification::CancelledNotification(cancelled) = &notification.notification
                    && let Some(id) = &cancelled.params.request_id
                {
                    self.open_requests.remove(id);
                }
            }
            // agsh sends the client no requests, and rmcp would end the session if its first message were a response.
            JsonRpcMessage::Response(_) | JsonRpcMessage::Error(_) => return None,
        }
        Some(message)
    }
}

impl Transport<RoleServer> for PipeTransport {
    type Error = io::Error;

    fn send(&mut self, message: ServerJsonRpcMessage) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let id = match &message {
            JsonRpcMessage::Response(response) => Some(&response.id),
            JsonRpcMessage::Error(error) => error.id.as_ref(),
            JsonRpcMessage::Request(_) | JsonRpcMessage::Notification(_) => None,
        };
        let permit = id.and_then(|id| self.open_requests.remove(id)).flatten();
        std::future::ready(self.output.send(&message, permit))
    }

    // This must be cancel-safe, because rmcp drops the future whenever it has something to send. The pending line is
    // therefore stored in `self` across awaits.
    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        loop {
            if self.next.is_none() {
                self.next = self.lines.recv().await;
            }
            let permit = match &self.next {
                None => break,
                // A notification needs no permit, because it may cancel a call and so release one.
                Some((Line::Message(message), _)) if matches!(**message, JsonRpcMessage::Notification(_)) => None,
                Some((_, bytes)) => self.limiter.acquire(*bytes).await,
            };
            let (line, _) = self.next.take()?;
            if let Some(message) = self.track_message(line, permit) {
                return Some(message);
            }
        }
        // After the end of input, rmcp gives open calls only a few seconds. Report the end only once they have
        // finished.
        self.limiter.wait_until_idle().await;
        None
    }

    async fn close(&mut self) -> io::Result<()> {
        Ok(())
    }
}

async fn read_messages(input: Input, read: &mpsc::Sender<(Line, usize)>) -> io::Result<()> {
    let mut input = BufReader::new(input);
    while let Some(line) = lines::read(&mut input).await? {
        if read.send(line).await.is_err() {
            break;
        }
    }
    Ok(())
}
