//! Describes one access that a run attempted, in a form that can be evaluated against any manifest.

use std::fmt;
use std::path::PathBuf;

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_policy::address::{parse_destination, parse_request};
use agsh_policy::decision::kind_granting;
use agsh_policy::http::parse_method;
use agsh_policy::{Access, Decision, Endpoint, Evaluator, HostName, Kind, NO_RULE, SealedManifest, Target};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AccessQuery {
    Verb(String),
    Path(PathBuf, Rights),
    /// The name of an abstract Unix socket, without its `@`.
    Abstract(String),
    /// A host name or an IP address, with its port.
    Connect(String),
    Listen(String),
    Lookup(String),
    /// An HTTP method and a URL.
    Request(String, String),
}

impl fmt::Display for AccessQuery {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Verb(verb) => write!(formatter, "call {verb}"),
            Self::Path(path, need) => match kind_granting(*need) {
                (Kind::Libraries, ..) => write!(formatter, "map {}", text::from_os(path)),
                (_, operation, _) => write!(formatter, "{operation} {}", text::from_os(path)),
            },
            Self::Abstract(name) => write!(formatter, "unix @{name}"),
            Self::Connect(target) => write!(formatter, "connect {target}"),
            Self::Listen(target) => write!(formatter, "listen {target}"),
            Self::Lookup(name) => write!(formatter, "look up {name}"),
            Self::Request(method, url) => write!(formatter, "{method} {url}"),
        }
    }
}

/// Evaluates `query` against the evaluator's manifest. `original` is the manifest under which the access was attempted.
/// It determines whether a path referred to a file of the host or to one in a private directory.
pub fn decide(evaluator: &Evaluator, query: &AccessQuery, original: &SealedManifest) -> Result<Decision, String> {
    Ok(match query {
        AccessQuery::Verb(verb) => decide_verb(evaluator, verb),
        AccessQuery::Path(path, need) => match evaluator.sealed().private_dir_of(path) {
            Some(dir) if original.private_dir_of(path).is_none() => evaluator.decide_hidden(path, dir, *need),
            _ => evaluator.decide_aliased(path, &[], *need),
        },
        AccessQuery::Abstract(name) => evaluator.decide(&Access::Abstract(name.as_bytes().into())),
        AccessQuery::Connect(target) => match parse_destination(target) {
            Ok((protocol, Endpoint::Name(name), port)) if !name.is_localhost() => {
                evaluator.decide_name(&name, protocol, port)
            }
            _ => evaluator.decide(&Access::Net(parse_request(target, false)?)),
        },
        AccessQuery::Listen(target) => evaluator.decide(&Access::Net(parse_request(target, true)?)),
        AccessQuery::Lookup(name) => evaluator.decide_lookup(&HostName::parse(name)?),
        AccessQuery::Request(method, url) => {
            evaluator.explain_http(&parse_method(method, false)?, &Target::parse(url)?)
        }
    })
}

fn decide_verb(evaluator: &Evaluator, verb: &str) -> Decision {
    let allowed = evaluator.sealed().verbs.iter().any(|held| held == verb);
    Decision {
        allowed,
        operation: "call",
        target: verb.into(),
        rule: if allowed { "verbs" } else { NO_RULE }.into(),
        by_deny: false,
        reason: None,
        floor: false,
        guard: false,
        quiet: false,
        suggestion: (!allowed).then(|| format!("verbs = [\"{verb}\"]")),
        request: None,
        message: String::new(),
        finding: None,
    }
}
