//! Reads `daemon.toml`. That file can hold a collector's password, so it is separate from `host.toml`, which every user
//! must be able to read.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Read as _};
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};

use agsh_base::home::Home;
use agsh_ipc::settings::{Collector, Destination, Network, Protocol, Retention, Rotation, Settings, Tls};
use agsh_policy::Origin;
use agsh_policy::limits::{self, parse_seconds};
use anyhow::{Context as _, anyhow, bail, ensure};
use serde::Deserialize;

use crate::listen::{parse_address, read_pem};

/// The size limit of `daemon.toml`, which is the same as a manifest's.
const MAX_FILE_BYTES: u64 = 256 << 10;
/// The default `idle_timeout`. It is long enough that consecutive commands find the BPF programs still loaded.
const DEFAULT_IDLE_SECONDS: u64 = 60;
/// The lowest `max_size`. A smaller log would not hold one run's start and a few calls, and a smaller export file would
/// rotate with each batch.
const MIN_BYTES: u64 = 1 << 20;
const DEFAULT_EXPORT_FILE_BYTES: u64 = 100 << 20;
const DEFAULT_FILES_KEPT: u32 = 10;
/// Each rotation renames every file that is kept, so their number is limited.
const MAX_FILES_KEPT: u32 = 1000;
/// Each exporter reads and encodes every event, so their number is limited.
const MAX_EXPORTERS: usize = 16;
/// An exporter's name goes into events and metrics, so its length is limited.
const MAX_NAME_BYTES: usize = 32;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    version: Option<u32>,
    idle_timeout: Option<String>,
    listen: Listen,
    retention: RetentionKeys,
    export: BTreeMap<String, Export>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Listen {
    http: Option<String>,
    grpc: Option<String>,
    tls_cert: Option<PathBuf>,
    tls_key: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct RetentionKeys {
    max_age: Option<String>,
    max_size: Option<String>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct Export {
    otlp: Option<String>,
    /// This is left untyped, because the parser's error for a wrong type would quote the value, which may be a
    /// password.
    headers: Option<toml::Value>,
    ca_file: Option<PathBuf>,
    tls_cert: Option<PathBuf>,
    tls_key: Option<PathBuf>,
    allow_plaintext: Option<bool>,
    file: Option<PathBuf>,
    max_size: Option<String>,
    keep: Option<u32>,
}

/// Reads and validates `daemon.toml`. A missing file gives the defaults.
pub fn load(home: &Home) -> anyhow::Result<(Settings, Network)> {
    let path = home.settings();
    let (text, mode) = match read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => (String::new(), 0),
        result => result.with_context(|| format!("cannot read {}", path.display()))?,
    };
    ensure!(text.len() as u64 <= MAX_FILE_BYTES, "{} is over {} KiB", path.display(), MAX_FILE_BYTES >> 10);
    let (settings, network) = parse(&text, &home.config).with_context(|| format!("in {}", path.display()))?;
    let has_headers = |to: &Destination| matches!(to, Destination::Otlp(collector) if !collector.headers.is_empty());
    if settings.exporters.values().any(has_headers) && mode & 0o077 != 0 {
        bail!("other users can read the headers in {0}; run `chmod 600 {0}`", path.display());
    }
    Ok((settings, network))
}

/// Returns a file's text, cut one byte beyond the size limit, and the mode of the same open file.
fn read(path: &Path) -> std::io::Result<(String, u32)> {
    let file = std::fs::File::open(path)?;
    let mode = file.metadata()?.mode();
    let mut text = String::new();
    file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)?;
    Ok((text, mode))
}

/// Parses the text of `daemon.toml`. Relative paths in it are resolved against `directory`.
fn parse(text: &str, directory: &Path) -> anyhow::Result<(Settings, Network)> {
    // The parser's full error shows the offending line, which may hold a password, so only its message is used.
    let file: File = toml::from_str(text).map_err(|error| {
        let line = text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|&byte| byte == b'\n').count();
        anyhow!("line {}: {}", line + 1, error.message())
    })?;
    ensure!(file.version.is_none_or(|version| version == 1), "this release reads only `version = 1`");
    ensure!(file.export.len() <= MAX_EXPORTERS, "there are over {MAX_EXPORTERS} exporters");
    let idle_seconds = match file.idle_timeout.as_deref() {
        None => Some(DEFAULT_IDLE_SECONDS),
        Some("never") => None,
        Some(time) => Some(parse_duration("idle_timeout", time)?),
    };
    let retention = Retention {
        max_age_seconds: file.retention.max_age.map(|age| parse_duration("retention.max_age", &age)).transpose()?,
        max_bytes: file.retention.max_size.map(|size| parse_max_size("retention.max_size", &size)).transpose()?,
    };
    let mut exporters = BTreeMap::new();
    let mut paths = BTreeSet::new();
    for (name, export) in file.export {
        let destination = export.check(&name, directory).with_context(|| format!("export.{name}"))?;
        if let Destination::File(Rotation { path, .. }) = &destination {
            ensure!(paths.insert(path.clone()), "two exporters write {}", path.display());
        }
        exporters.insert(name, destination);
    }
    Ok((Settings { idle_seconds, retention, exporters }, file.listen.check(directory).context("listen")?))
}

fn parse_duration(key: &str, text: &str) -> anyhow::Result<u64> {
    parse_seconds(text).map_err(|advice| anyhow!("{key}: {advice}"))
}

fn parse_max_size(key: &str, text: &str) -> anyhow::Result<u64> {
    let bytes = limits::parse_size(&text.trim().to_ascii_lowercase()).filter(|&bytes| bytes >= MIN_BYTES);
    bytes.with_context(|| format!("{key}: write a size of at least 1 MiB with its unit, such as \"10GiB\""))
}

fn read_tls(directory: &Path, chain: Option<PathBuf>, key: Option<PathBuf>) -> anyhow::Result<Option<Tls>> {
    ensure!(chain.is_some() == key.is_some(), "tls_cert and tls_key go together");
    let Some((chain, key)) = chain.zip(key) else { return Ok(None) };
    Ok(Some(Tls { certificates: read_pem(&directory.join(chain))?, key: read_pem(&directory.join(key))? }))
}

impl Listen {
    fn check(self, directory: &Path) -> anyhow::Result<Network> {
        let mut addresses: Vec<(Protocol, SocketAddr)> = Vec::new();
        for (protocol, text) in [(Protocol::Http, self.http), (Protocol::Grpc, self.grpc)] {
            if let Some(text) = text {
                let address = parse_address(&text).map_err(|advice| anyhow!(advice))?;
                addresses.push((protocol, address));
            }
        }
        Ok(Network { addresses, tls: read_tls(directory, self.tls_cert, self.tls_key)? })
    }
}

impl Export {
    /// Validates one exporter. Each step takes the keys that it uses out of `self`, so a key that is left over belongs
    /// to the other kind of exporter.
    fn check(mut self, name: &str, directory: &Path) -> anyhow::Result<Destination> {
        let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'));
        ensure!(
            is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()),
            "a name has up to {MAX_NAME_BYTES} of a-z, 0-9, `-` and `_`"
        );
        let destination = match (self.otlp.take(), self.file.take()) {
            (Some(url), None) => Destination::Otlp(self.collector(url, directory)?),
            (None, Some(path)) => Destination::File(self.rotation(path)?),
            _ => bail!("give either `otlp`, a collector's URL, or `file`, a path"),
        };
        ensure!(self == Self::default(), "`max_size` and `keep` are for `file`, and the other keys for `otlp`");
        Ok(destination)
    }

    fn collector(&mut self, url: String, directory: &Path) -> anyhow::Result<Collector> {
        // The causes of this error and of the one for `headers` are left out, since they could quote a password.
        let origin = Origin::try_from(url)
            .map_err(|_| anyhow!("otlp: write a URL with no path or password, such as https://collector:4317"))?;
        let allows_plaintext = self.allow_plaintext.take() == Some(true);
        ensure!(
            origin.secure || origin.host.is_loopback() || allows_plaintext,
            "events would reach {origin} in the clear; use https://, or set allow_plaintext = true"
        );
        let headers = match self.headers.take() {
            Some(value) => value.try_into().map_err(|_| anyhow!("headers: write a table of strings"))?,
            None => BTreeMap::new(),
        };
        let authorities = self.ca_file.take().map(|path| read_pem(&directory.join(path))).transpose()?;
        let identity = read_tls(directory, self.tls_cert.take(), self.tls_key.take())?;
        ensure!(origin.secure || (authorities.is_none() && identity.is_none()), "certificates need an https:// URL");
        Ok(Collector { origin, headers, authorities, identity })
    }

    fn rotation(&mut self, path: PathBuf) -> anyhow::Result<Rotation> {
        ensure!(path.is_absolute() && path.file_name().is_some(), "file: write the absolute path of a file");
        let max_bytes = match self.max_size.take() {
            Some(size) => parse_max_size("max_size", &size)?,
            None => DEFAULT_EXPORT_FILE_BYTES,
        };
        let keep = self.keep.take().unwrap_or(DEFAULT_FILES_KEPT);
        ensure!((1..=MAX_FILES_KEPT).contains(&keep), "keep: write a number from 1 to {MAX_FILES_KEPT}");
        Ok(Rotation { path, max_bytes, keep })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_packaged_file_asks_for_nothing_and_its_examples_are_valid() {
        let text = include_str!("../../../../packaging/daemon.toml");
        let (settings, network) = parse(text, Path::new("/")).unwrap();
        assert!(
            settings.exporters.is_empty() && settings.retention.max_bytes.is_none() && network.addresses.is_empty()
        );
        let examples = text.lines().filter(|line| !line.starts_with("##") && !line.contains(".pem"));
        let examples: Vec<_> = examples.map(|line| line.trim_start_matches('#')).collect();
        let (settings, network) = parse(&examples.join("\n"), Path::new("/")).unwrap();
        assert_eq!((settings.exporters.len(), network.addresses.len()), (2, 2));
        assert_eq!(settings.retention.max_age_seconds, Some(90 * 86_400));
    }

    #[test]
    fn each_mistake_is_named_and_no_password_is_repeated() {
        for (text, complaint) in [
            ("version = 2", "only `version = 1`"),
            ("\n[retention]\nmax_sise = '1GiB'", "line 3: unknown field `max_sise`"),
            ("retention.max_size = '12'", "at least 1 MiB"),
            ("retention.max_age = '12'", "retention.max_age: write whole seconds"),
            ("listen.tls_key = 'k'", "go together"),
            ("[export.a]", "export.a: give either"),
            ("export.A.file = '/x'", "a name has"),
            ("export.a.file = 'x'", "absolute"),
            ("export.a = { file = '/x', keep = 0 }", "keep: write"),
            ("export.a.file = '/x'\nexport.b.file = '/x'", "two exporters"),
            ("export.a = { otlp = 'http://localhost:1', keep = 1 }", "are for `file`"),
            ("export.a.otlp = 'http://collector:4317'", "in the clear"),
            ("export.a.otlp = 'https://me:hunter2@collector'", "no path or password"),
            ("export.a = { otlp = 'https://c', headers = 'hunter2' }", "a table of strings"),
            ("listen = { tls_cert = '-----BEGIN hunter2', tls_key = 'k' }", "name of a file"),
            ("export.a.headers.authorization = 'hunter2", "line 1"),
            ("export.a = { otlp = 'https://c', ca_file = 'absent' }", "cannot read /nonexistent/absent"),
        ] {
            let error = format!("{:#}", parse(text, Path::new("/nonexistent")).err().unwrap());
            assert!(error.contains(complaint) && !error.contains("hunter2"), "{text}: {error}");
        }
        assert!(parse("export.a = { otlp = 'http://c:4317', allow_plaintext = true }", Path::new("/")).is_ok());
    }
}
