//! The human door over gRPC. Each service only translates: [`Control`] decides.

mod authority;
mod identities;
mod inbox;
mod requests;
mod secrets;
mod services;
#[cfg(test)]
pub mod tests;
mod triggers;
mod wire;

use std::pin::Pin;

use axum::extract::State;
use axum::middleware::{Next, from_fn_with_state};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_stream::{Stream, StreamExt as _};
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;

use self::wire::Wire;
use super::connection::{Caller, Connection};
use crate::broker::control::{Control, ControlError, Person, in_time};
use crate::broker::events::Feed;
use crate::proto;

/// HTTP/2 tells clients this number, and they queue further calls.
const STREAMS_PER_CONNECTION: u32 = 32;
/// A request holds no more than a few names and a short text.
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// What a client may send ahead of its being read. Requests are small, so the least that HTTP/2 starts with.
const WINDOW_BYTES: u32 = 65_535;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot describe the gRPC services")]
    Reflection(#[from] tonic_reflection::server::Error),
    #[error("cannot serve gRPC")]
    Serve(#[from] tonic::transport::Error),
}

/// Serves `agsh.v1`, with health and reflection, until the future is dropped.
pub async fn serve(connections: mpsc::Receiver<Connection>, control: Control) -> Result<(), Error> {
    let (reporter, health) = tonic_health::server::health_reporter();
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let mut routes = Routes::new(health.max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(reflection().build_v1()?.max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(reflection().build_v1alpha()?.max_decoding_message_size(MAX_REQUEST_BYTES));
    macro_rules! add {
        ($service:ty) => {
            reporter.set_service_status(<$service as NamedService>::NAME, ServingStatus::Serving).await;
            routes = routes.add_service(<$service>::new(control.clone()).max_decoding_message_size(MAX_REQUEST_BYTES));
        };
    }
    add!(proto::audit_server::AuditServer<Control>);
    add!(proto::chat_server::ChatServer<Control>);
    add!(proto::identities_server::IdentitiesServer<Control>);
    add!(proto::inbox_server::InboxServer<Control>);
    add!(proto::requests_server::RequestsServer<Control>);
    add!(proto::runs_server::RunsServer<Control>);
    add!(proto::secrets_server::SecretsServer<Control>);
    add!(proto::triggers_server::TriggersServer<Control>);
    let connections = ReceiverStream::new(connections).map(|connection| std::io::Result::Ok(Wire::from(connection)));
    let server = Server::builder()
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .initial_connection_window_size(WINDOW_BYTES)
        .initial_stream_window_size(WINDOW_BYTES)
        .add_routes(routes.into_axum_router().layer(from_fn_with_state(control, identify)).into());
    Ok(server.serve_with_incoming(connections).await?)
}

/// Stands before every service, so that none answers a caller who is not a person.
async fn identify(
    State(control): State<Control>,
    mut request: axum::extract::Request,
    next: Next,
) -> axum::response::Response {
    let headers = request.headers();
    let person = match request.extensions().get::<Caller>() {
        Some(Caller::Local(person)) => person.clone(),
        Some(Caller::Remote(remote)) => remote.bearer(&control, headers).await,
        None => Err(ControlError::Denied("unknown caller".into())),
    };
    match person {
        Ok(person) => {
            request.extensions_mut().insert(person);
            // A check of the chain takes as long as the log is.
            if request.uri().path() == "/agsh.v1.Audit/Verify" {
                return next.run(request).await;
            }
            in_time(next.run(request)).await.unwrap_or_else(|why| Status::from(why).into_http())
        }
        Err(why) => Status::from(why).into_http(),
    }
}

/// The person behind a request.
fn person<T>(request: &Request<T>) -> Result<Person, Status> {
    request.extensions().get().cloned().ok_or_else(|| Status::permission_denied("unknown caller"))
}

type Answer<T> = Result<Response<T>, Status>;
type Items<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

fn streamed<T: 'static>(feed: Feed<T>) -> Response<Items<T>> {
    Response::new(Box::pin(feed.map(|item| Ok(item?))))
}

impl From<ControlError> for Status {
    fn from(error: ControlError) -> Self {
        match error {
            ControlError::Unauthenticated(why) => Self::unauthenticated(why),
            ControlError::Denied(why) => Self::permission_denied(why),
            ControlError::NotFound(why) => Self::not_found(why),
            ControlError::Invalid(why) => Self::invalid_argument(why),
            ControlError::Conflict(why) => Self::failed_precondition(why),
            ControlError::Exhausted(why) => Self::resource_exhausted(why),
            ControlError::Damaged(why) => Self::data_loss(why),
            ControlError::Unavailable(why) => Self::unavailable(why),
        }
    }
}
