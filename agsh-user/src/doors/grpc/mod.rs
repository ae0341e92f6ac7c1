//! The human door: the log and the live runs, over gRPC on a Unix socket.

mod authority;
mod connection;
mod quota;
mod services;
#[cfg(test)]
pub mod tests;

use std::sync::Arc;

use tokio::net::UnixListener;
use tokio::sync::mpsc;
use tokio_stream::StreamExt as _;
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::InterceptorLayer;
use tonic::transport::Server;

use self::services::{AuditService, RunsService};
use crate::audit::Log;
use crate::broker::control::Control;
use crate::proto::{self, audit_server::AuditServer, runs_server::RunsServer};

/// HTTP/2 tells clients this number, and they queue further calls.
const STREAMS_PER_CONNECTION: u32 = 32;
/// A request holds no more than an id and a few names.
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

/// Serves the audit and runs services, with health and reflection, until the future is dropped.
pub async fn serve(listener: UnixListener, log: Log, broker: Arc<dyn Control>) -> Result<(), Error> {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<AuditServer<AuditService>>().await;
    reporter.set_serving::<RunsServer<RunsService>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let (admitted, connections) = mpsc::channel(1);
    let server = Server::builder()
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .initial_connection_window_size(WINDOW_BYTES)
        .initial_stream_window_size(WINDOW_BYTES)
        .layer(InterceptorLayer::new(|request| connection::person(&request).map(|_| request)))
        .add_service(
            AuditServer::new(AuditService::new(log, Arc::clone(&broker))).max_decoding_message_size(MAX_REQUEST_BYTES),
        )
        .add_service(RunsServer::new(RunsService(broker.clone())).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(health.max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(reflection().build_v1()?.max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(reflection().build_v1alpha()?.max_decoding_message_size(MAX_REQUEST_BYTES))
        .serve_with_incoming(ReceiverStream::new(connections).map(Ok::<_, std::io::Error>));
    let ((), result) = tokio::join!(connection::accept(listener, broker, admitted), server);
    Ok(result?)
}
