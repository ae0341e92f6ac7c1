//! What the gRPC services share.

use std::pin::Pin;

use agsh_broker::{ControlApi, EventStream, Principal};
use tokio_stream::{Stream, StreamExt as _};
use tonic::{Request, Response, Status};

/// Implements every service of `agsh.v1`, by passing each call on.
pub(crate) struct Service {
    pub control: ControlApi,
}

/// The person behind a request.
pub(crate) fn person<T>(request: &Request<T>) -> Result<Principal, Status> {
    request.extensions().get().cloned().ok_or_else(|| Status::permission_denied("unknown caller"))
}

pub(crate) type Answer<T> = Result<Response<T>, Status>;

pub(crate) type Items<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

pub(crate) fn streamed<T: 'static>(feed: EventStream<T>) -> Response<Items<T>> {
    Response::new(Box::pin(feed.map(|item| Ok(item?))))
}
