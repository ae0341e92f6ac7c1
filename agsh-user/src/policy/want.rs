//! One thing that a run asked of its manifest, in a form that any manifest can be asked about.

use std::fmt;
use std::path::PathBuf;

use agsh_common::rights::Rights;

use super::address::{parse_destination, parse_request};
use super::decision::{Decision, NO_RULE, kind_granting};
use super::http::parse_method;
use super::judge::{Access, Judge};
use super::names::HostName;
use super::rules::Kind;
use super::sealed::Sealed;
use super::target::{Endpoint, Target};
use crate::text;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Want {
    Verb(String),
    Path(PathBuf, Rights),
    /// An abstract socket, without its `@`.
    Abstract(String),
    /// A name or an address, with its port.
    Connect(String),
    Listen(String),
    Lookup(String),
    /// A method and a URL.
    Request(String, String),
}

impl fmt::Display for Want {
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

impl Judge {
    /// `then` is the manifest under which it was wanted, which says whether a path was the host's.
    pub fn decide_want(&self, want: &Want, then: &Sealed) -> Result<Decision, String> {
        Ok(match want {
            Want::Verb(verb) => self.decide_verb(verb),
            Want::Path(path, need) => match self.sealed().private_dir_of(path) {
                Some(dir) if then.private_dir_of(path).is_none() => self.decide_hidden(path, dir, *need),
                _ => self.decide_aliased(path, &[], *need),
            },
            Want::Abstract(name) => self.decide(&Access::Abstract(name.as_bytes().into())),
            Want::Connect(target) => match parse_destination(target) {
                Ok((protocol, Endpoint::Name(name), port)) if !name.is_localhost() => {
                    self.decide_name(&name, protocol, port)
                }
                _ => self.decide(&Access::Net(parse_request(target, false)?)),
            },
            Want::Listen(target) => self.decide(&Access::Net(parse_request(target, true)?)),
            Want::Lookup(name) => self.decide_lookup(&HostName::parse(name)?),
            Want::Request(method, url) => self.explain_http(&parse_method(method, false)?, &Target::parse(url)?),
        })
    }

    fn decide_verb(&self, verb: &str) -> Decision {
        let allowed = self.sealed().verbs.iter().any(|held| held == verb);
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
}
