//! Exports OTLP logs over gRPC. This uses HTTP/2 directly, because tonic's client maps a proxy's error page to the same
//! status codes as a collector's rejection, and only a real rejection may cause events to be dropped.

use std::sync::Arc;
use std::time::Duration;

use agsh_api::pem::{certificates, crypto_provider, private_key};
use agsh_base::error::{Context as _, Error, Result};
use agsh_base::text;
use agsh_ipc::settings::{Collector, Tls};
use agsh_policy::Origin;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bytes::Bytes;
use http_body_util::{BodyExt as _, Full, Limited};
use hyper::client::conn::http2::{self, SendRequest};
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message as _;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;
use tonic::Code;

use crate::export::messages::{self, ExportResponse, PartialSuccess};
use crate::export::outcome::Outcome;

const METHOD: &str = "/opentelemetry.proto.collector.logs.v1.LogsService/Export";
/// The timeout of one attempt, including connecting.
const TIMEOUT: Duration = Duration::from_secs(30);
/// The size limit of a reply, which normally holds only a count and a message.
const MAX_REPLY_BYTES: usize = 1 << 20;
/// The size of a gRPC message's prefix: a compression flag and a length.
const FRAME_BYTES: usize = 5;

pub(crate) struct Client {
    origin: Origin,
    headers: HeaderMap,
    tls: Option<TlsConnector>,
    connection: Option<Connection>,
}

struct Connection {
    sender: SendRequest<Full<Bytes>>,
    /// The connection's I/O task. Dropping it closes the connection, even if the collector has stopped reading.
    _driver: JoinSet<hyper::Result<()>>,
}

impl Client {
    pub(crate) fn new(collector: &Collector) -> Result<Self> {
        let mut headers = HeaderMap::new();
        let agent = concat!("agsh/", env!("CARGO_PKG_VERSION"));
        let own = [("content-type", "application/grpc"), ("te", "trailers"), ("user-agent", agent)];
        let given = collector.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        for (name, value) in given.chain(own) {
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            let (name, value) =
                header.ok_or_else(|| Error::new("a header has a character that HTTP does not allow"))?;
            headers.insert(name, value);
        }
        let tls = if collector.origin.secure { Some(connector(collector)?) } else { None };
        Ok(Self { origin: collector.origin.clone(), headers, tls, connection: None })
    }

    pub(crate) async fn export(&mut self, records: &[Vec<u8>]) -> Outcome {
        let origin = self.origin.clone();
        let timed_out = |_| Err(Error::new(format!("{origin} did not answer within {} s", TIMEOUT.as_secs())));
        let outcome = tokio::time::timeout(TIMEOUT, self.call(records)).await.unwrap_or_else(timed_out);
        outcome.unwrap_or_else(|error| Outcome::Retry(None, error.to_string()))
    }

    /// Makes one Export call. The connection is kept for reuse only if the call got a gRPC response.
    async fn call(&mut self, records: &[Vec<u8>]) -> Result<Outcome> {
        let mut connection = match self.connection.take().filter(|kept| !kept.sender.is_closed()) {
            Some(kept) => kept,
            None => self.connect().await?,
        };
        let message = messages::request(records);
        let len = u32::try_from(message.len()).context("cannot frame the request")?;
        let body = Full::from([&[0], len.to_be_bytes().as_slice(), &message].concat());
        let mut request =
            hyper::Request::post(format!("{}{METHOD}", self.origin)).body(body).context("cannot make the request")?;
        request.headers_mut().clone_from(&self.headers);
        let sent = connection.sender.send_request(request).await;
        let (head, body) = sent.context(format_args!("cannot send to {}", self.origin))?.into_parts();
        let body = Limited::new(body, MAX_REPLY_BYTES).collect().await;
        let body =
            body.map_err(std::io::Error::other).context(format_args!("cannot read the reply of {}", self.origin))?;
        // A trailers-only response has its status in the headers.
        let trailers = body.trailers().cloned().unwrap_or(head.headers);
        let Some(outcome) = parse_outcome(&trailers, &body.to_bytes()) else {
            return Err(Error::new(format!("{} answered {}, and not in gRPC", self.origin, head.status)));
        };
        self.connection = Some(connection);
        Ok(outcome)
    }

    async fn connect(&self) -> Result<Connection> {
        let host = self.origin.host.to_string();
        let host = host.trim_matches(['[', ']']);
        let stream = TcpStream::connect((host, self.origin.port)).await;
        let stream = stream.and_then(|stream| stream.set_nodelay(true).map(|()| stream));
        let stream = stream.context(format_args!("cannot connect to {}", self.origin))?;
        let Some(tls) = &self.tls else { return handshake(stream).await };
        let name = ServerName::try_from(host.to_owned()).context("cannot name the collector")?;
        let stream = tls.connect(name, stream).await.context(format_args!("cannot start TLS with {}", self.origin))?;
        handshake(stream).await
    }
}

async fn handshake(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<Connection> {
    let (sender, work) =
        http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await.context("cannot start HTTP/2")?;
    Ok(Connection { sender, _driver: JoinSet::from_iter([work]) })
}

fn connector(collector: &Collector) -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &collector.authorities {
        Some(pem) => certificates(pem, "ca_file")?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let config = ClientConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions();
    let config = config.context("cannot set up TLS")?.with_root_certificates(roots);
    let mut config = match &collector.identity {
        None => config.with_no_client_auth(),
        Some(Tls { certificates: chain, key }) => {
            let key = private_key(key, "tls_key")?;
            config
                .with_client_auth_cert(certificates(chain, "tls_cert")?, key)
                .context("cannot use tls_cert with tls_key")?
        }
    };
    config.alpn_protocols = vec![b"h2".into()];
    Ok(Arc::new(config).into())
}

/// Interprets a collector's response by OTLP's rules. Returns `None` if it is not a gRPC response.
fn parse_outcome(trailers: &HeaderMap, body: &[u8]) -> Option<Outcome> {
    let text = |name| trailers.get(name).and_then(|value| value.to_str().ok());
    let code = Code::from_i32(text("grpc-status")?.parse().ok()?);
    let message = percent_encoding::percent_decode_str(text("grpc-message").unwrap_or_default()).decode_utf8_lossy();
    let details =
        text("grpc-status-details-bin").and_then(|text| STANDARD_NO_PAD.decode(text.trim_end_matches('=')).ok());
    let delay = details.and_then(|details| messages::retry_delay(&details));
    let why = format!("{code:?}: {message}");
    Some(match code {
        Code::Ok => match ExportResponse::decode(body.get(FRAME_BYTES..)?).ok()?.partial_success {
            PartialSuccess { rejected_log_records: 0, error_message } => {
                if !error_message.is_empty() {
                    tracing::warn!("a collector warns: {}", text::printable(&text::clip(&error_message)));
                }
                Outcome::Delivered
            }
            PartialSuccess { rejected_log_records, error_message } => {
                Outcome::Rejected(Some(rejected_log_records), error_message)
            }
        },
        Code::Cancelled
        | Code::DeadlineExceeded
        | Code::Aborted
        | Code::OutOfRange
        | Code::Unavailable
        | Code::DataLoss => Outcome::Retry(delay, why),
        Code::ResourceExhausted if delay.is_some() => Outcome::Retry(delay, why),
        // OTLP says to drop the batch for these too, but then an expired password would lose every event until someone
        // noticed.
        Code::Unauthenticated | Code::PermissionDenied | Code::Unimplemented | Code::NotFound => Outcome::Refused(why),
        _ => Outcome::Rejected(None, why),
    })
}
