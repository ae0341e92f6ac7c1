//! The crypto provider and the PEM parsing that all uses of TLS share.

use std::sync::Arc;

use agsh_base::error::{Error, Result};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject as _;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but the other provider takes minutes to build")]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Parses the certificates in `pem`, and fails if there are none. `file` names the source in the error.
pub fn certificates(pem: &str, file: &str) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    all.filter(|all| !all.is_empty()).ok_or_else(|| Error::new(format!("{file} holds no certificate in PEM")))
}

pub fn private_key(pem: &str, file: &str) -> Result<PrivateKeyDer<'static>> {
    // Discard the parser's error, which can quote a line of the key file.
    PrivateKeyDer::from_pem_slice(pem.as_bytes())
        .map_err(|_| Error::new(format!("{file} holds no unencrypted private key in PEM")))
}
