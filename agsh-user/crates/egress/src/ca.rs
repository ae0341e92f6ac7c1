//! The per-run CA with which the proxy intercepts TLS. Only that run trusts it, and its key never leaves the broker.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use agsh_api::pem;
use agsh_base::atomic_file;
use agsh_base::error::{Context as _, Result};
use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_ipc::run::{RunId, TrustFiles};
use agsh_policy::Endpoint;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;

use crate::connection::{ALPN_HTTP1, ALPN_HTTP2};
use crate::{java_store, shared};

/// The most server certificates cached for a run. A wildcard rule would otherwise let the cache grow without bound.
const MAX_HOSTS: usize = 64;
/// Certificates must be valid for at least this long, which is the largest allowed `limits.wall_time`.
const VALID_YEARS: i32 = 10;

pub(crate) struct RunCa {
    issuer: Issuer<'static, KeyPair>,
    servers: Mutex<BTreeMap<Endpoint, Arc<ServerConfig>>>,
}

fn key_file(home: &Home, run: RunId) -> PathBuf {
    shared::ca_key_directory(home).join(format!("{run}.key"))
}

/// Returns the parameters common to all certificates. Validity starts yesterday, in case the clock is set back.
fn parameters(name: String, hosts: Vec<String>) -> Result<CertificateParams> {
    let yesterday =
        jiff::tz::Offset::UTC.to_datetime(jiff::Timestamp::now()).date().yesterday().context("cannot tell the date")?;
    let year = i32::from(yesterday.year());
    let month = yesterday.month().cast_unsigned();
    let mut parameters = CertificateParams::new(hosts).context("cannot name a certificate")?;
    parameters.not_before = rcgen::date_time_ymd(year, month, yesterday.day().cast_unsigned());
    parameters.not_after = rcgen::date_time_ymd(year + VALID_YEARS + 1, month, 1);
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    Ok(parameters)
}

impl RunCa {
    /// Loads the run's CA key if an earlier broker stored one. Otherwise creates the CA and writes the run's trust
    /// files, which hold the CA's certificate followed by `roots`.
    pub(crate) fn open(home: &Home, run: RunId, roots: &str) -> Result<Self> {
        let mut parameters = parameters(format!("agsh run {run}"), Vec::new())?;
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = if let Ok(stored) = std::fs::read(key_file(home, run)) {
            KeyPair::try_from(stored).context("cannot read the key of the run's CA")?
        } else {
            let key = KeyPair::generate().context("cannot make a key for the run's CA")?;
            let certificate = parameters.self_signed(&key).context("cannot make the run's CA")?;
            let files = run.trust_files(home);
            let trusted = format!("{}{roots}", certificate.pem());
            let store = java_store::encode(&pem::certificates(&trusted, "the trusted certificates")?);
            let wgetrc = [b"ca_certificate = ", files.pem.as_os_str().as_encoded_bytes(), b"\n"].concat();
            for (path, content) in [(&files.pem, trusted.as_bytes()), (&files.java, &store), (&files.wget, &wgetrc)] {
                atomic_file::store_unsynced(path, content, 0o644)?;
            }
            atomic_file::store_unsynced(&key_file(home, run), key.serialized_der(), 0o600)?;
            key
        };
        Ok(Self { issuer: Issuer::new(parameters, key), servers: Mutex::default() })
    }

    pub(crate) fn remove(home: &Home, run: RunId) {
        let TrustFiles { pem, java, wget } = run.trust_files(home);
        for path in [key_file(home, run), pem, java, wget] {
            let _ = std::fs::remove_file(path);
        }
    }

    /// Returns a TLS server configuration with a certificate for `host` that this CA has signed.
    pub(crate) fn server_config_for(&self, host: &Endpoint) -> Result<Arc<ServerConfig>> {
        let mut servers = lock(&self.servers);
        if let Some(server) = servers.get(host) {
            return Ok(Arc::clone(server));
        }
        let mut parameters = parameters("agsh proxy".into(), vec![host.to_string().replace(['[', ']'], "")])?;
        parameters.use_authority_key_identifier_extension = true;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate().context("cannot make a key for the proxy")?;
        let certificate =
            parameters.signed_by(&key, &self.issuer).context(format_args!("cannot make a certificate for {host}"))?;
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let mut server = ServerConfig::builder_with_provider(pem::crypto_provider())
            .with_safe_default_protocol_versions()
            .context("cannot set up TLS")?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.into()], key)
            .context("cannot set up TLS")?;
        server.alpn_protocols = vec![ALPN_HTTP2.into(), ALPN_HTTP1.into(), b"http/1.0".into()];
        server.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        if servers.len() >= MAX_HOSTS {
            servers.clear();
        }
        Ok(Arc::clone(servers.entry(host.clone()).or_insert(Arc::new(server))))
    }
}
