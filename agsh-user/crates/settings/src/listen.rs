//! The flags and parsers shared by the commands that listen on TCP.

use std::fs::File;
use std::io::Read as _;
use std::net::{SocketAddr, ToSocketAddrs as _};
use std::path::{Path, PathBuf};

use agsh_ipc::settings::Tls;
use anyhow::{Context as _, ensure};

/// The size limit of a PEM file. It is many times the longest certificate chain that a client would accept.
const MAX_PEM_BYTES: u64 = 1 << 20;

/// The TLS flags of a command that listens. The command must put its address flags in a group named `listeners`.
#[derive(clap::Args)]
pub struct TlsFlags {
    /// Speak TLS, with this certificate and its chain in PEM. Any address but loopback needs it.
    #[arg(long, value_name = "FILE", requires_all = ["tls_key", "listeners"])]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM.
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

impl TlsFlags {
    pub fn read(&self) -> anyhow::Result<Option<Tls>> {
        let Some((chain, key)) = self.tls_cert.as_ref().zip(self.tls_key.as_ref()) else { return Ok(None) };
        Ok(Some(Tls { certificates: read_pem(chain)?, key: read_pem(key)? }))
    }
}

pub fn read_pem(path: &Path) -> anyhow::Result<String> {
    // Someone may pass a key where its file name belongs. The error for a missing file would print that key.
    ensure!(
        !path.to_string_lossy().contains("-----BEGIN"),
        "give the name of a file, and not a key or certificate itself"
    );
    let mut text = String::new();
    let read = File::open(path).and_then(|file| file.take(MAX_PEM_BYTES + 1).read_to_string(&mut text));
    let len = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(len as u64 <= MAX_PEM_BYTES, "{} is over {MAX_PEM_BYTES} bytes", path.display());
    Ok(text)
}

/// Parses `HOST:PORT`, or a port alone, which means 127.0.0.1. If a name has several addresses, IPv4 is preferred.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let found = match text.strip_prefix(':').unwrap_or(text).parse::<u16>() {
        Ok(port) => ("127.0.0.1", port).to_socket_addrs(),
        Err(_) => text.to_socket_addrs(),
    };
    let first = found.ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    first.ok_or_else(|| "write an address and a port, such as 127.0.0.1:8765".into())
}
