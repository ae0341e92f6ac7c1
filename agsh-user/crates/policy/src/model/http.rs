//! The rules of `[[net.http]]`.

use std::net::IpAddr;

use agsh_common::net::NetRequest;
use agsh_common::net::flag::{LISTEN, TCP};
use agsh_patterns::address::{self, Block};
use agsh_patterns::glob::expand_braces;
use agsh_patterns::names::{NamePattern, NameRule};
use agsh_patterns::ports::{Range, parse_range};
use agsh_patterns::target::{Endpoint, Origin, Readings, Target, default_port, read_path};
use serde::{Deserialize, Serialize};

use crate::model::rules::Rule;

/// The most HTTP rules in one manifest. Each request is matched against every rule.
pub(crate) const MAX_HTTP_RULES: usize = 256;
/// The most methods, paths or address blocks in one rule.
const MAX_ITEMS: usize = 16;
const MAX_WORD_BYTES: usize = 64;
const MAX_PATH_BYTES: usize = 1024;
/// A variable that stands for every origin that the rule's secret is bound to.
const SECRET_ORIGIN_VARIABLE: &str = "${origin}";
/// A variable that stands for a repository's origin and path. A rule that uses it is a template: it allows nothing
/// itself, and is copied for each repository.
pub(crate) const REPOSITORY: &str = "${repository}";
const ANY_METHOD: &str = "*";
/// The method under which a WebSocket is checked and logged. It opens with a `GET`, but lets the run send anything, so
/// a rule for reading must not allow it.
pub const WEBSOCKET: &str = "WEBSOCKET";
/// Methods that are never sent, even for [`ANY_METHOD`]. `TRACE` would echo a secret, and `CONNECT` could reach any
/// host.
const UNSAFE_METHODS: [&str; 2] = ["TRACE", "CONNECT"];

/// An HTTP rule as the manifest has it. [`HttpRule`] is serialized in this form, so deserializing always validates it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HttpRuleSpec {
    /// Where the rule was written, as `FILE:LINE`.
    pub origin: String,
    pub url: String,
    pub methods: Vec<String>,
    pub secret: Option<String>,
    /// Private networks in which the broker may connect to the host. The run itself gains no access to them.
    pub addresses: Vec<String>,
    pub reason: Option<String>,
    /// The rule was generated for a server of `[model]`.
    #[serde(default)]
    pub is_model: bool,
    /// Set if agsh generated the rule from the user's settings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub purpose: Option<Purpose>,
}

/// What a generated rule is for. Dropping the network can spare these rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    Registry,
    /// A third-party agent's own model.
    Agent,
    /// A remote server of `[servers]`.
    Server,
}

/// The hosts and ports that an HTTP rule applies to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Site {
    /// The origins that the rule's secret is bound to.
    OfSecret,
    Names(NamePattern, Range),
    Address(IpAddr, Range),
}

/// A parsed and validated HTTP rule.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "HttpRuleSpec", into = "HttpRuleSpec")]
pub struct HttpRule {
    pub written: HttpRuleSpec,
    pub(crate) secure: bool,
    pub site: Site,
    /// Set by `${origin=URL}`, which limits the rule to that origin, provided that the secret is bound to it.
    pub(crate) only_at: Option<Origin>,
    /// One pattern for each alternative of the braces, in each of the three [`Readings`].
    paths: Vec<[Vec<Segment>; 3]>,
    query: Vec<(String, String)>,
    pub(crate) networks: Vec<Block>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Segment {
    AnyDepth,
    /// The bytes of one segment, with `None` for a `*`.
    Glob(Vec<Option<u8>>),
}

impl From<HttpRule> for HttpRuleSpec {
    fn from(rule: HttpRule) -> Self {
        rule.written
    }
}

impl TryFrom<HttpRuleSpec> for HttpRule {
    type Error = String;

    fn try_from(mut written: HttpRuleSpec) -> Result<Self, String> {
        if written.methods.len().max(written.addresses.len()) > MAX_ITEMS || written.url.len() > MAX_PATH_BYTES {
            return Err(format!(
                "this rule is too large; use a URL of up to {MAX_PATH_BYTES} bytes, and lists of up to {MAX_ITEMS}"
            ));
        }
        written.methods = written.methods.iter().map(|method| parse_method(method, true)).collect::<Result<_, _>>()?;
        written.methods.sort();
        written.methods.dedup();
        if let Some(secret) = &written.secret {
            check_secret_name(secret)?;
        }
        let one_origin = written.url.strip_prefix("${origin=").and_then(|rest| rest.split_once('}'));
        let only_at = one_origin.map(|(origin, _)| Origin::try_from(origin.to_owned())).transpose()?;
        let after_variable = one_origin.map(|(_, rest)| rest).or_else(|| written.url.strip_prefix(REPOSITORY));
        let (secure, site, rest) = match after_variable {
            Some(rest) if rest.starts_with('/') => (true, Site::OfSecret, rest),
            _ => parse_site(&written.url)?,
        };
        if site == Site::OfSecret && written.secret.is_none() {
            return Err(format!(
                "{SECRET_ORIGIN_VARIABLE} stands for the origins of the rule's secret; add `secret = \"NAME\"`"
            ));
        }
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        if rest.contains('#') || query.contains(['*', '{']) {
            return Err("a rule has no fragment, and no wildcard in its query; \
                 list just the parameters that a request must have"
                .into());
        }
        let query = url::form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        let paths = expand_braces(if path.is_empty() { "/**" } else { path })?;
        if paths.len() > MAX_ITEMS {
            return Err(format!("the braces stand for over {MAX_ITEMS} paths; use a wildcard"));
        }
        let mut paths: Vec<_> = paths.iter().map(|path| parse_path(path)).collect::<Result<_, _>>()?;
        if written.url.starts_with(REPOSITORY) {
            paths.clear();
        }
        let networks = written.addresses.iter().map(|network| address::parse_bare(network));
        let networks = networks.collect::<Result<Vec<_>, _>>()?.concat();
        Ok(Self { written, secure, site, only_at, paths, query, networks })
    }
}

pub fn parse_method(text: &str, wildcard: bool) -> Result<String, String> {
    let plain = text.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-');
    let method = text.to_ascii_uppercase();
    if UNSAFE_METHODS.contains(&method.as_str()) {
        return Err(format!("agsh never sends {method}; use another method"));
    }
    if (plain && (1..=MAX_WORD_BYTES).contains(&text.len())) || (wildcard && text == ANY_METHOD) {
        return Ok(method);
    }
    Err("this is not an HTTP method; write one such as GET or POST".into())
}

pub fn check_secret_name(name: &str) -> Result<(), String> {
    let plain = name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-_".contains(&byte));
    if plain && (1..=MAX_WORD_BYTES).contains(&name.len()) {
        return Ok(());
    }
    Err(format!("this is not a secret's name; use up to {MAX_WORD_BYTES} small letters, digits, `-` and `_`"))
}

/// Returns the value that a run sees in place of a secret. A program need not send it, since the broker sets the header
/// either way.
pub fn placeholder(secret: &str) -> String {
    format!("agsh-placeholder-{secret}")
}

/// Returns whether a rule's URL uses TLS, its hosts and ports, and the remaining path and query.
fn parse_site(url: &str) -> Result<(bool, Site, &str), String> {
    if let Some(rest) = url.strip_prefix(SECRET_ORIGIN_VARIABLE).filter(|rest| rest.is_empty() || rest.starts_with('/'))
    {
        return Ok((true, Site::OfSecret, rest));
    }
    let (secure, rest) = match url.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => (true, rest),
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => (false, rest),
        _ => return Err("the URL must start with https://; write one such as https://example.org/**".into()),
    };
    let (authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    if authority.contains('@') {
        return Err("a URL cannot hold a user or a password; name a secret with `secret = \"NAME\"`".into());
    }
    let (host, range) = match authority.rsplit_once(':').filter(|(_, ports)| !ports.contains(']')) {
        Some((host, ports)) => (host, parse_range(ports)?),
        None => (authority, (default_port(secure), default_port(secure))),
    };
    let (site, is_loopback) = if let Ok(Endpoint::Address(address)) = Endpoint::parse(host) {
        (Site::Address(address, range), address.is_loopback())
    } else {
        let pattern = NamePattern::parse(host)?;
        let is_localhost = pattern.is_localhost();
        (Site::Names(pattern, range), is_localhost)
    };
    if !secure && !is_loopback {
        return Err("only loopback may be reached without TLS; use https://".into());
    }
    Ok((secure, site, rest))
}

fn parse_path(path: &str) -> Result<[Vec<Segment>; 3], String> {
    // This byte never occurs in UTF-8, so it can stand for `*` during percent-decoding while `%2A` stays a literal
    // star.
    const STAR: u8 = 0xff;
    let segment = |bytes: Vec<u8>| match bytes[..] {
        [STAR, STAR] => Ok(Segment::AnyDepth),
        _ if bytes.windows(2).any(|pair| pair == [STAR, STAR]) => {
            Err("`**` must be a whole segment, as in `/repos/**`; within one, use `*`".to_owned())
        }
        _ => Ok(Segment::Glob(bytes.into_iter().map(|byte| (byte != STAR).then_some(byte)).collect())),
    };
    if read_path(path)?.iter().flatten().flatten().any(|&byte| byte == STAR) {
        return Err("the path is not UTF-8; write `*` for that part".into());
    }
    let [strict, lenient, cut] =
        read_path(&path.replace('*', "%FF"))?.map(|reading| reading.into_iter().map(segment).collect::<Result<_, _>>());
    Ok([strict?, lenient?, cut?])
}

/// Whether `items` match `pattern`, in which a star matches any number of items. The worst case takes quadratic time.
fn glob<P, T>(pattern: &[P], items: &[T], is_star: impl Fn(&P) -> bool, takes: impl Fn(&P, &T) -> bool) -> bool {
    let mut at = 0;
    let mut item = 0;
    let mut last_star = None;
    while item < items.len() {
        if pattern.get(at).is_some_and(&is_star) {
            at += 1;
            last_star = Some((at, item));
        } else if pattern.get(at).is_some_and(|part| takes(part, &items[item])) {
            at += 1;
            item += 1;
        } else if let Some((after_star, taken)) = last_star {
            at = after_star;
            item = taken + 1;
            last_star = Some((at, item));
        } else {
            return false;
        }
    }
    pattern[at..].iter().all(is_star)
}

/// Whether `outer` matches every path that `inner` does. A wildcard in `inner` is matched only by a wildcard in
/// `outer`, so this serves both to match a literal path and to compare two patterns.
fn covers(outer: &[Segment], inner: &[Segment]) -> bool {
    glob(
        outer,
        inner,
        |part| *part == Segment::AnyDepth,
        |part, segment| match (part, segment) {
            // A server may merge repeated slashes, so `*` must not match an empty segment.
            (Segment::Glob(part), Segment::Glob(segment)) => {
                part.is_empty() == segment.is_empty() && glob(part, segment, Option::is_none, PartialEq::eq)
            }
            _ => false,
        },
    )
}

fn as_segments(reading: &[Vec<u8>]) -> Vec<Segment> {
    reading.iter().map(|segment| Segment::Glob(segment.iter().copied().map(Some).collect())).collect()
}

impl HttpRule {
    pub fn secret(&self) -> Option<&str> {
        self.written.secret.as_deref()
    }

    /// Whether the rule is for the run's model, or for the model of its agent. No switch takes those.
    pub fn is_for_a_model(&self) -> bool {
        self.written.is_model || self.written.purpose == Some(Purpose::Agent)
    }

    pub fn cite(&self) -> String {
        let HttpRuleSpec { origin, url, is_model, .. } = &self.written;
        if *is_model {
            format!("{origin}: model.url \"{}\"", url.trim_end_matches("/**"))
        } else if self.written.purpose == Some(Purpose::Server) {
            format!("{origin}: servers.url \"{url}\"")
        } else {
            format!("{origin}: net.http \"{url}\"")
        }
    }

    /// Describes the rule, as in `GET,POST https://example.org/** with secret github`.
    pub fn describe(&self) -> String {
        format!("{} {}{}", self.written.methods.join(","), self.written.url, self.describe_terms())
    }

    pub(crate) fn describe_terms(&self) -> String {
        let HttpRuleSpec { secret, addresses, .. } = &self.written;
        let secret = secret.as_ref().map(|name| format!(" with secret {name}")).unwrap_or_default();
        let at = if addresses.is_empty() { String::new() } else { format!(" at {}", addresses.join(",")) };
        format!("{secret}{at}")
    }

    /// Whether the rule can match a loopback host, which is the only kind that may be reached without TLS.
    pub fn may_be_loopback(&self) -> bool {
        match &self.site {
            Site::OfSecret => true,
            Site::Names(pattern, _) => pattern.is_localhost(),
            Site::Address(address, _) => address.is_loopback(),
        }
    }

    pub fn is_secure(&self) -> bool {
        self.secure
    }

    /// Whether the rule applies to `host` at `port`, or at any port if that is `None`. `bound` returns the origins that
    /// a secret is bound to.
    pub fn is_for_host(&self, host: &Endpoint, port: Option<u16>, bound: &impl Fn(&str) -> Vec<Origin>) -> bool {
        let within = |(first, last): Range| port.is_none_or(|port| (first..=last).contains(&port));
        match (&self.site, host) {
            (Site::OfSecret, _) => {
                let origins = self.secret().map(bound).unwrap_or_default();
                origins
                    .iter()
                    .filter(|own| self.only_at.as_ref().is_none_or(|only| only == *own))
                    .any(|own| own.host == *host && within((own.port, own.port)))
            }
            (Site::Names(pattern, range), Endpoint::Name(name)) => {
                pattern.matches(name) && pattern.is_localhost() == name.is_localhost() && within(*range)
            }
            (Site::Address(own, range), Endpoint::Address(address)) => own == address && within(*range),
            _ => false,
        }
    }

    pub fn is_for(&self, origin: &Origin, bound: &impl Fn(&str) -> Vec<Origin>) -> bool {
        self.secure == origin.secure && self.is_for_host(&origin.host, Some(origin.port), bound)
    }

    pub fn allows_method(&self, method: &str) -> bool {
        self.written.methods.iter().any(|own| own == method || own == ANY_METHOD || (own == "GET" && method == "HEAD"))
    }

    pub fn allows_path(&self, target: &Target) -> bool {
        let readings: &Readings = &target.readings;
        self.covers_path(&readings.each_ref().map(|reading| as_segments(reading)))
            && self.query.iter().all(|(key, value)| target.has_only(key, value))
    }

    /// Like [`Self::allows_path`], but it is enough that some server could read the path so. The query does not count.
    pub(crate) fn may_cover_path(&self, target: &Target) -> bool {
        let readings = target.readings.each_ref().map(|reading| as_segments(reading));
        self.paths.iter().flatten().any(|own| readings.iter().any(|reading| covers(own, reading)))
    }

    fn covers_path(&self, inner: &[Vec<Segment>; 3]) -> bool {
        self.paths.iter().any(|path| path.iter().zip(inner).all(|(own, inner)| covers(own, inner)))
    }

    /// Returns a copy that allows no request. The copy still keeps a run from reaching the rule's hosts in any other
    /// way.
    pub fn without_methods(&self) -> Self {
        Self { written: HttpRuleSpec { methods: Vec::new(), ..self.written.clone() }, ..self.clone() }
    }

    /// Whether this rule allows every path and query that `inner` does.
    pub fn covers_paths_of(&self, inner: &Self) -> bool {
        inner.paths.iter().all(|path| self.covers_path(path))
            && self.query.iter().all(|pair| inner.query.contains(pair))
    }

    pub(crate) fn may_dial(&self, request: &NetRequest) -> bool {
        self.networks.iter().any(|block| block.contains(request))
    }

    /// Returns the deny rule that blocks direct connections to this rule's hosts, so that the run must use the proxy.
    /// Returns `None` if the hosts are a secret's origins, which are not known here.
    pub fn direct_connection_deny(&self) -> Option<Rule> {
        let HttpRuleSpec { origin, url, .. } = self.written.clone();
        let mut rule = Rule { origin, text: url, ..Rule::default() };
        match &self.site {
            Site::OfSecret => return None,
            Site::Names(pattern, range) if pattern.is_localhost() => {
                rule.blocks = address::LOOPBACKS.map(|address| Block::connect(address, *range)).into();
            }
            Site::Names(pattern, range) => {
                rule.names.push(NameRule { pattern: pattern.clone(), range: *range, protocols: TCP });
            }
            Site::Address(address, range) => rule.blocks.push(Block::connect(*address, *range)),
        }
        // Without TLS, whoever listens on the port gets the secret.
        if let Site::Names(_, range) | Site::Address(_, range) = &self.site
            && !self.secure
            && self.secret().is_some()
        {
            rule.blocks.extend(Block::everything(LISTEN).map(|block| block.on(*range)));
        }
        Some(rule)
    }
}
