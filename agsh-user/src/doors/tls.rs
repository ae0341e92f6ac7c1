//! The server's side of TLS, for the doors that listen on TCP.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject as _;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

use crate::error::{Doing as _, Error, Result};

/// From the contents of `--tls-cert` and `--tls-key`. `protocol` is its name in ALPN.
pub fn acceptor(certificates: &str, key: &str, protocol: &str) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_slice_iter(certificates.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    let chain = chain.filter(|chain| !chain.is_empty());
    let chain = chain.ok_or_else(|| Error("the file of --tls-cert holds no certificate in PEM".into()))?;
    // The parser's own errors can quote a line of the file.
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
        .map_err(|_| Error("the file of --tls-key holds no unencrypted private key in PEM".into()))?;
    let mut config = ServerConfig::builder_with_provider(crate::egress::trust::cryptography())
        .with_safe_default_protocol_versions()
        .and_then(|config| config.with_no_client_auth().with_single_cert(chain, key))
        .doing("use --tls-cert with --tls-key")?;
    config.alpn_protocols = vec![protocol.into()];
    Ok(Arc::new(config).into())
}
