//! Types and helpers that the gRPC services share.

use std::pin::Pin;

use agsh_broker::{ControlApi, EventStream, Principal};
use tokio_stream::{Stream, StreamExt as _};
use tonic::{Request, Response, Status};

/// Implements every service of `agsh.v1` by forwarding each call to [`ControlApi`].
pub(crate) struct Service {
    pub control: ControlApi,
}

/// Returns the principal that the authentication middleware attached to `request`.
pub(crate) fn principal<T>(request: &Request<T>) -> Result<Principal, Status> {
    request.extensions().get().cloned().ok_or_else(|| Status::permission_denied("unknown caller"))
}

pub(crate) type RpcResult<T> = Result<Response<T>, Status>;

pub(crate) type ResponseStream<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

pub(crate) fn stream_response<T: 'static>(events: EventStream<T>) -> Response<ResponseStream<T>> {
    Response::new(Box::pin(events.map(|item| Ok(item?))))
}
