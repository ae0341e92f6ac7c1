//! The human door's gRPC server. The services only translate requests, and [`ControlApi`] authorizes and executes them.

pub(crate) mod audit_and_runs;
pub(crate) mod authority_fix;
pub(crate) mod connection;
pub(crate) mod identities;
pub(crate) mod inbox;
pub(crate) mod requests;
pub(crate) mod secrets;
pub(crate) mod service;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod tools;
pub(crate) mod triggers;

use agsh_api::proto;
use agsh_broker::control::with_request_timeout;
use agsh_broker::{ControlApi, ControlError};
use axum::extract::State;
use axum::middleware::{Next, from_fn_with_state};
use tokio::sync::mpsc;
use tokio_stream::StreamExt as _;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::ServingStatus;

use crate::connection::{Caller, Connection};
use crate::grpc::connection::GrpcConnection;
use crate::grpc::service::Service;

/// The HTTP/2 limit on concurrent streams. Clients queue any further calls.
const STREAMS_PER_CONNECTION: u32 = 32;
/// A request contains at most a few names and a short text.
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// The flow-control window, which bounds how much unread data a client can send. Requests are small, so this is
/// HTTP/2's initial default.
const WINDOW_BYTES: u32 = 65_535;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot describe the gRPC services")]
    Reflection(#[from] tonic_reflection::server::Error),
    #[error("cannot serve gRPC")]
    Serve(#[from] tonic::transport::Error),
}

/// Serves `agsh.v1`, with health and reflection, until the future is dropped.
pub(crate) async fn serve(connections: mpsc::Receiver<Connection>, control: ControlApi) -> Result<(), Error> {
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
            routes = routes.add_service(
                <$service>::new(Service { control: control.clone() }).max_decoding_message_size(MAX_REQUEST_BYTES),
            );
        };
    }
    add!(proto::audit_server::AuditServer<Service>);
    add!(proto::chat_server::ChatServer<Service>);
    add!(proto::identities_server::IdentitiesServer<Service>);
    add!(proto::inbox_server::InboxServer<Service>);
    add!(proto::requests_server::RequestsServer<Service>);
    add!(proto::runs_server::RunsServer<Service>);
    add!(proto::secrets_server::SecretsServer<Service>);
    add!(proto::tools_server::ToolsServer<Service>);
    add!(proto::triggers_server::TriggersServer<Service>);
    let connections =
        ReceiverStream::new(connections).map(|connection| std::io::Result::Ok(GrpcConnection::from(connection)));
    let server = Server::builder()
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .initial_connection_window_size(WINDOW_BYTES)
        .initial_stream_window_size(WINDOW_BYTES)
        .add_routes(routes.into_axum_router().layer(from_fn_with_state(control, identify)).into());
    Ok(server.serve_with_incoming(connections).await?)
}

/// Middleware that authenticates every request, so that no service answers a caller who is not a principal.
async fn identify(
    State(control): State<ControlApi>,
    mut request: axum::extract::Request,
    next: Next,
) -> axum::response::Response {
    let headers = request.headers();
    let principal = match request.extensions().get::<Caller>() {
        Some(Caller::Local(principal)) => principal.clone(),
        Some(Caller::Remote(remote)) => remote.bearer(&control, headers).await,
        None => Err(ControlError::Denied("unknown caller".into())),
    };
    match principal {
        Ok(principal) => {
            request.extensions_mut().insert(principal);
            // Verifying the hash chain takes time proportional to the log's length, so it has no timeout.
            if request.uri().path() == "/agsh.v1.Audit/Verify" {
                return next.run(request).await;
            }
            with_request_timeout(next.run(request)).await.unwrap_or_else(|why| Status::from(why).into_http())
        }
        Err(why) => Status::from(why).into_http(),
    }
}
