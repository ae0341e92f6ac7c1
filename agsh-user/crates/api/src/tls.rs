//! Server-side TLS for agsh's TCP listeners.

use std::sync::Arc;

use agsh_base::error::{Context as _, Result};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme};
use tokio_rustls::TlsAcceptor;

use crate::pem;

/// The ALPN protocol name that gRPC uses.
pub const GRPC: &str = "h2";

/// Builds an acceptor from the contents of `--tls-cert` and `--tls-key`. `protocol` is the ALPN name. Only gRPC clients
/// are asked for a certificate, since a browser would prompt its user.
pub fn acceptor(certificates: &str, key: &str, protocol: &str) -> Result<TlsAcceptor> {
    let chain = pem::certificates(certificates, "the file of --tls-cert")?;
    let key = pem::private_key(key, "the file of --tls-key")?;
    let provider = pem::crypto_provider();
    let clients = if protocol == GRPC {
        Arc::new(AnyCertificate(provider.signature_verification_algorithms))
    } else {
        WebPkiClientVerifier::no_client_auth()
    };
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|config| config.with_client_cert_verifier(clients).with_single_cert(chain, key))
        .context("cannot use --tls-cert with --tls-key")?;
    config.alpn_protocols = vec![protocol.into()];
    Ok(Arc::new(config).into())
}

/// Accepts any client certificate whose private key the client holds. No CA is trusted: the broker looks up each
/// certificate by its fingerprint, as it does a token.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ClientCertVerifier for AnyCertificate {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
