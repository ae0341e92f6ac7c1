//! The URL of a request, normalized once, so that what is checked is what is sent.

use std::fmt;
use std::net::IpAddr;

use percent_encoding::percent_decode;
use serde::{Deserialize, Serialize};
use url::{Position, Url};

use crate::names::HostName;

/// The longest URL, which is more than most servers accept. A URL is logged in events and matched against every rule.
pub const MAX_URL_BYTES: usize = 8 << 10;
/// The most layers of percent-encoding in a path. Each proxy in front of a server can decode one layer.
const MAX_ENCODINGS: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Endpoint {
    Name(HostName),
    Address(IpAddr),
}

impl Endpoint {
    /// Parses a host name or an IP address. An IPv6 address may be in brackets.
    pub fn parse(text: &str) -> Result<Self, String> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        match bare.parse::<IpAddr>() {
            Ok(address) => Ok(Self::Address(address.to_canonical())),
            Err(_) => HostName::parse(text).map(Self::Name),
        }
    }

    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Name(name) => name.is_localhost(),
            Self::Address(address) => address.is_loopback(),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(formatter),
            Self::Address(IpAddr::V4(v4)) => v4.fmt(formatter),
            Self::Address(IpAddr::V6(v6)) => write!(formatter, "[{v6}]"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Origin {
    pub secure: bool,
    pub host: Endpoint,
    pub port: u16,
}

pub fn default_port(secure: bool) -> u16 {
    if secure { 443 } else { 80 }
}

impl Origin {
    /// Returns the host and port as they appear in a `Host` header.
    pub fn authority(&self) -> String {
        if self.port == default_port(self.secure) {
            self.host.to_string()
        } else {
            format!("{}:{}", self.host, self.port)
        }
    }
}

impl TryFrom<String> for Origin {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let target = Target::parse(&text)?;
        if target.path_and_query() != "/" {
            return Err(format!("an origin has no path; write {}", target.origin));
        }
        Ok(target.origin)
    }
}

impl From<Origin> for String {
    fn from(origin: Origin) -> Self {
        origin.to_string()
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}://{}", if self.secure { "https" } else { "http" }, self.authority())
    }
}

/// Three interpretations of a path's segments, all of which a rule must match: that of a strict server, that of the
/// most lenient server, and that of a server behind a decoding proxy, where an encoded `?` or `#` ends the path.
pub type Readings = [Vec<Vec<u8>>; 3];

/// The normalized URL of a request. Its errors and `Display` omit the query's values, which may be tokens.
#[derive(Clone, Debug)]
pub struct Target {
    pub origin: Origin,
    url: Url,
    pub readings: Readings,
}

impl Target {
    pub fn parse(text: &str) -> Result<Self, String> {
        Self::parse_from(None, text)
    }

    /// Resolves the `location` of a redirect against this URL.
    pub fn join(&self, location: &str) -> Result<Self, String> {
        Self::parse_from(Some(&self.url), location)
    }

    fn parse_from(base: Option<&Url>, text: &str) -> Result<Self, String> {
        let too_long = || format!("the URL is over the limit of {MAX_URL_BYTES} bytes");
        if text.len() > MAX_URL_BYTES {
            return Err(too_long());
        }
        let mut url = Url::options()
            .base_url(base)
            .parse(text)
            .map_err(|error| format!("this is not a URL such as https://example.org/a: {error}"))?;
        url.set_fragment(None);
        if url.as_str().len() > MAX_URL_BYTES {
            return Err(too_long());
        }
        if !matches!(url.scheme(), "http" | "https") {
            return Err("a URL must start with https:// or http://".into());
        }
        if !url.username().is_empty() || url.password().is_some() {
            return Err(
                "a URL cannot hold a user or a password; bind a secret to its origin with `agsh secret set`".into()
            );
        }
        let secure = url.scheme() == "https";
        let host = Endpoint::parse(url.host_str().unwrap_or_default())?;
        let origin = Origin { secure, host, port: url.port().unwrap_or(default_port(secure)) };
        Ok(Self { origin, readings: read_path(url.path())?, url })
    }

    pub fn path_and_query(&self) -> &str {
        &self.url[Position::BeforePath..]
    }

    /// Returns the URL with the query's values. The run may see it, but it must not be logged.
    pub fn with_query(&self) -> String {
        format!("{}{}", self.origin, self.path_and_query())
    }

    /// Returns the URL pattern that matches only this origin and path.
    pub fn as_rule(&self) -> String {
        format!("{}{}", self.origin, self.url.path().replace('*', "%2A"))
    }

    pub fn has_parameter(&self, key: &str) -> bool {
        self.url.query_pairs().any(|(name, _)| name == key)
    }

    /// Whether the query has `key`, and only with `value`. Some servers also split pairs at `;` or ignore the case of
    /// keys, so every pair that any of them would take for `key` is checked.
    pub fn has_only(&self, key: &str, value: &str) -> bool {
        let lenient = self.url.query().unwrap_or_default().replace(';', "&");
        let pairs = url::form_urlencoded::parse(lenient.as_bytes()).chain(self.url.query_pairs());
        self.has_parameter(key)
            && pairs.filter(|(name, _)| name.eq_ignore_ascii_case(key)).all(|(_, given)| given == value)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}{}", self.origin, self.url.path())?;
        let Some(query) = self.url.query() else { return Ok(()) };
        for (index, pair) in query.split('&').enumerate() {
            let separator = if index == 0 { '?' } else { '&' };
            // A pair with no `=`, or with `=` only as base64 padding, is all value, so none of it is printed.
            match pair.split_once('=') {
                Some((key, value)) if !value.trim_start_matches('=').is_empty() => {
                    write!(formatter, "{separator}{key}=*")?;
                }
                _ => write!(formatter, "{separator}*")?,
            }
        }
        Ok(())
    }
}

/// Splits a path into its [`Readings`]. Refuses a path that some server could resolve to a different location.
pub fn read_path(path: &str) -> Result<Readings, String> {
    let path = path.strip_prefix('/').unwrap_or(path).as_bytes();
    let strict = path.split(|&byte| byte == b'/').map(|segment| percent_decode(segment).collect()).collect();
    let mut decoded = path.to_vec();
    for _ in 0..MAX_ENCODINGS {
        decoded = percent_decode(&decoded).collect();
    }
    // Servlet containers drop what follows a `;`, and Windows takes a backslash for a slash.
    let split = |path: &[u8]| -> Vec<Vec<u8>> {
        path.split(|byte| b"/\\".contains(byte))
            .map(|segment| segment.iter().copied().take_while(|&byte| byte != b';').collect())
            .collect()
    };
    let lenient = split(&decoded);
    let cut = split(decoded.split(|byte| b"?#".contains(byte)).next().unwrap_or_default());
    if lenient.iter().chain(&cut).any(|segment| matches!(segment.trim_ascii(), b"." | b".."))
        || decoded.iter().any(u8::is_ascii_control)
        || percent_decode(&decoded).count() != decoded.len()
    {
        return Err(
            "the path hides a dot segment or a control character, so servers would differ on where it leads".into()
        );
    }
    Ok([strict, lenient, cut])
}
