//! Evaluates a recorded denial again, to find out whether a later grant allows the operation.

use agsh_common::rights::Rights;
use agsh_patterns::address::{parse_destination, parse_request};
use agsh_patterns::names::HostName;
use agsh_patterns::target::{Endpoint, Target};

use crate::evaluate::evaluator::{Access, Evaluator};

impl Evaluator {
    /// Whether this manifest allows the operation that an earlier denial recorded as `operation` and `target`.
    pub fn allows_recorded(&self, operation: &str, target: &str) -> bool {
        let path = |need| Some(self.decide(&Access::Path { path: target.into(), need }));
        let decision = match (operation, parse_destination(target)) {
            ("call", _) => return self.sealed().has_verb(target) && self.check_verb(target, |_| false).is_ok(),
            ("read", _) => path(Rights::READ),
            ("write", _) => path(Rights::WRITE),
            ("exec", _) => path(Rights::MAP),
            ("unix", _) => match target.strip_prefix('@') {
                Some(name) => Some(self.decide(&Access::Abstract(name.into()))),
                None => path(Rights::UNIX),
            },
            ("connect", Ok((protocol, Endpoint::Name(name), port))) => Some(self.decide_name(&name, protocol, port)),
            ("connect", Err(_)) => HostName::parse(target).ok().map(|name| self.decide_lookup(&name)),
            ("connect" | "listen", _) => {
                parse_request(target, operation == "listen").ok().map(|request| self.decide(&Access::Net(request)))
            }
            ("http", _) => target
                .split_once(' ')
                .and_then(|(method, url)| Some(self.explain_http(method, &Target::parse(url).ok()?))),
            _ => None,
        };
        decision.is_some_and(|decision| decision.allowed)
    }
}
