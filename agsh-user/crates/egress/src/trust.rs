//! The certificates that the broker trusts: the system's, and any that the operator adds.

use std::io::Read as _;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use agsh_api::pem::crypto_provider;
use agsh_base::error::{Context as _, Error, Result};
use agsh_base::sync::lock;
use agsh_policy::EgressSettings;
use pem::{EncodeConfig, LineEnding, Pem};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject as _;
use rustls::{ClientConfig, RootCertStore};

/// The size limit of `egress.ca_file`. It is many times the size of a distribution's whole CA store.
const MAX_CA_FILE_BYTES: u64 = 4 << 20;
/// Paths of which at least one gets a new mtime whenever a distribution's tools update its CA store.
const STORES: [&str; 4] =
    ["/etc/ssl/certs", "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

pub struct Trust {
    pub client: Arc<ClientConfig>,
    /// The trusted certificates in PEM, for a run's programs.
    pub pem: String,
}

/// The mtime of each source of certificates, which tells whether the cache is stale.
type Stamp = Vec<(PathBuf, Option<SystemTime>)>;

#[derive(Default)]
pub struct TrustCache(Mutex<Option<(Stamp, Arc<Trust>)>>);

impl TrustCache {
    /// Returns the trusted certificates, reloading them only if one of their sources has changed.
    pub fn get(&self, settings: &EgressSettings) -> Result<Arc<Trust>> {
        let chosen = ["SSL_CERT_FILE", "SSL_CERT_DIR"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
        let paths = STORES.into_iter().map(PathBuf::from).chain(chosen).chain(settings.ca_file.clone());
        let stamp: Stamp =
            paths.map(|path| (path.clone(), path.metadata().and_then(|file| file.modified()).ok())).collect();
        let mut cached = lock(&self.0);
        if let Some((_, trust)) = cached.as_ref().filter(|(known, _)| *known == stamp) {
            return Ok(Arc::clone(trust));
        }
        let trust = Arc::new(load(settings)?);
        *cached = Some((stamp, Arc::clone(&trust)));
        Ok(trust)
    }
}

fn unreadable_ca_file(path: &Path, cause: std::io::Error) -> Error {
    let failure = format!("cannot read egress.ca_file {}", path.display());
    if cause.kind() != std::io::ErrorKind::PermissionDenied {
        return Error::with_cause(failure, cause);
    }
    // The broker's Landlock rules name a file in a home only as it was at the broker's start.
    Error::with_cause(format!("{failure} (if it is in a home and is new, restart agsh's services)"), cause)
}

fn load(settings: &EgressSettings) -> Result<Trust> {
    let system = rustls_native_certs::load_native_certs();
    for error in &system.errors {
        tracing::warn!("in the system's CA store: {error}");
    }
    let mut certificates = system.certs;
    if let Some(path) = &settings.ca_file {
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_CA_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|cause| unreadable_ca_file(path, cause))?;
        if bytes.len() as u64 > MAX_CA_FILE_BYTES {
            return Err(Error::new(format!(
                "egress.ca_file {} is over {} MiB",
                path.display(),
                MAX_CA_FILE_BYTES >> 20
            )));
        }
        let read = CertificateDer::pem_slice_iter(&bytes).collect::<Result<Vec<_>, _>>();
        certificates.extend(read.context(format_args!("cannot read egress.ca_file {}", path.display()))?);
    }
    let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
    // `encode_many_config` would put a blank line between the certificates.
    let encode =
        |certificate: &CertificateDer| pem::encode_config(&Pem::new("CERTIFICATE", certificate.to_vec()), config);
    let pem = certificates.iter().map(encode).collect();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    let mut client = ClientConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()
        .context("cannot set up TLS")?
        .with_root_certificates(roots)
        .with_no_client_auth();
    // Session resumption would let a server link one user's requests to another's.
    client.resumption = rustls::client::Resumption::disabled();
    Ok(Trust { client: Arc::new(client), pem })
}
