//! Checks an upload or an open connection again for each piece that the run sends, so that a switch of `[[after]]` ends
//! it. A piece is checked after it has arrived, so one that was sent after the switch never passes.

use std::io;
use std::sync::Arc;

use agsh_common::marks::Marks;
use agsh_policy::{Decision, Evaluator, Target};
use http_body_util::{BodyExt as _, StreamBody};
use hyper::Method;
use hyper::body::Body as _;
use tokio::io::{AsyncRead, AsyncReadExt as _, AsyncWrite, AsyncWriteExt as _};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::connection::BUFFER_BYTES;
use crate::context::RunContext;
use crate::request::{Body, Fault, Via};
use crate::request_log::log_request;
use crate::requester::Requester;

type Check = Box<dyn Fn(&Evaluator) -> Result<(), Box<Decision>> + Send + Sync>;

pub(crate) struct Recheck {
    run: Arc<RunContext>,
    method: Method,
    target: Target,
    marks: Marks,
    /// The switches that the request has itself thrown.
    spared: u8,
    check: Check,
}

impl Recheck {
    /// Returns `None` if the run has no switches.
    pub(crate) fn new(
        run: &Arc<RunContext>,
        method: &Method,
        target: &Target,
        spared: u8,
        check: Check,
    ) -> Option<Arc<Self>> {
        if run.evaluator().is_ok_and(|evaluator| evaluator.sealed().switches.is_empty()) {
            return None;
        }
        let marks = Requester::current().marks;
        Some(Arc::new(Self {
            run: Arc::clone(run),
            method: method.clone(),
            target: target.clone(),
            marks,
            spared,
            check,
        }))
    }

    async fn pass(&self) -> io::Result<()> {
        let checked = async {
            self.run.backend.catch_up().await?;
            (self.check)(&*self.run.evaluator_for(self.marks, self.spared)?).map_err(Fault::Denied)
        };
        let Err(fault) = checked.await else { return Ok(()) };
        let _ = log_request(&self.run, &self.method, &self.target, Via::Proxy, Err(&fault)).await;
        Err(io::Error::new(io::ErrorKind::PermissionDenied, fault.message()))
    }
}

/// Returns a body that breaks off once the check fails.
pub(crate) fn body(recheck: Option<&Arc<Recheck>>, mut body: Body) -> Body {
    let Some(recheck) = recheck.filter(|_| !body.is_end_stream()).cloned() else { return body };
    let (sink, frames) = mpsc::channel(1);
    Arc::clone(&recheck.run).spawn(async move {
        while let Some(frame) = tokio::select! { frame = body.frame() => frame, () = sink.closed() => None } {
            let frame = recheck.pass().await.map_err(Into::into).and(frame);
            let is_last = frame.is_err();
            if sink.send(frame).await.is_err() || is_last {
                break;
            }
        }
    });
    StreamBody::new(ReceiverStream::new(frames)).boxed()
}

/// Copies what the run sends, until it closes its side or the check fails.
pub(crate) async fn copy(
    recheck: Option<&Recheck>,
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let Some(recheck) = recheck else { return tokio::io::copy(from, to).await.map(drop) };
    let mut piece = Vec::with_capacity(BUFFER_BYTES);
    while from.read_buf(&mut piece).await? > 0 {
        recheck.pass().await?;
        to.write_all(&piece).await?;
        to.flush().await?;
        piece.clear();
    }
    Ok(())
}
