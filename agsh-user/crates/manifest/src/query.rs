//! Describes one access that a run attempted, in a form that can be evaluated against any manifest.

use std::fmt;
use std::path::{Path, PathBuf};

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_policy::address::{parse_destination, parse_request};
use agsh_policy::decision::kind_granting;
use agsh_policy::error::Error;
use agsh_policy::http::parse_method;
use agsh_policy::{
    Access, Decision, Endpoint, Evaluator, Gate, HostName, Invocation, Kind, NO_RULE, Origin, ProgramRule, Ruling,
    SealedManifest, Subject, Target, split_tool_verb,
};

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
    /// The start of a program, with its path and its words. Only `ask` and `refuse` of `[[programs]]` decide on it.
    Command(String, Vec<String>),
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
            Self::Command(_, words) => write!(formatter, "start {}", text::command_line(words)),
            Self::Request(method, url) => write!(formatter, "{method} {url}"),
        }
    }
}

/// Evaluates `query` against the evaluator's manifest. `original` is the manifest under which the access was attempted.
/// It determines whether a path referred to a file of the host or to one in a private directory.
pub fn decide(evaluator: &Evaluator, query: &AccessQuery, original: &SealedManifest) -> Result<Decision, String> {
    Ok(match query {
        AccessQuery::Verb(verb) => decide_verb(evaluator, verb),
        AccessQuery::Command(program, words) => decide_command(evaluator.sealed(), program, words),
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
    let sealed = evaluator.sealed();
    let server = split_tool_verb(verb).and_then(|(name, tool)| Some((name, tool, sealed.servers.get(name)?)));
    if !sealed.has_verb(verb) {
        let line = match server {
            Some((name, tool, _)) => format!("servers.{name}.tools = [\"{tool}\"]"),
            None => format!("verbs = [\"{verb}\"]"),
        };
        let message = format!("agsh denied call of {verb}: {NO_RULE}. To allow it, add {line} to the manifest.");
        let denial = Decision::new(false, "call", verb.into(), NO_RULE.into());
        return Decision { message: text::printable(&message), suggestion: Some(line), ..denial };
    }
    if let Err(denial) = evaluator.check_verb(verb, |_| false) {
        return *denial;
    }
    let rule = server.map_or("verbs".into(), |(name, _, server)| format!("{}: servers.{name}", server.origin));
    let message = text::printable(&format!("agsh allows call of {verb}: {rule}."));
    Decision { message, ..Decision::new(true, "call", verb.into(), rule) }
}

/// Returns what the rules of `[[programs]]` make of a command. Each variable has the form `NAME=value`.
pub fn rule_on(sealed: &SealedManifest, program: &str, words: &[String], variables: &[String], cwd: &Path) -> Ruling {
    let bytes = |all: &[String]| all.iter().map(|word| word.as_bytes().to_vec()).collect::<Vec<_>>();
    let command = Invocation {
        program: program.as_bytes(),
        argv: &bytes(words),
        variables: &bytes(variables),
        cwd: &|| Some(cwd.into()),
    };
    ProgramRule::rule_on(&sealed.programs, &command)
}

fn decide_command(sealed: &SealedManifest, program: &str, words: &[String]) -> Decision {
    let command = text::command_line(words);
    let Some((gate, index)) = rule_on(sealed, program, words, &[], &sealed.workspace).gate else {
        return Decision::new(true, "exec", command, "programs".into());
    };
    let rule = sealed.programs[index].cite();
    let finding = if gate == Gate::Ask { "asks a person before it starts" } else { "refuses" };
    Decision {
        message: text::printable(&format!("agsh {finding} {command}: {rule}.")),
        by_deny: true,
        ..Decision::new(false, "exec", command, rule)
    }
}

/// Returns a bit for each switch that `query` throws if it is allowed.
pub fn throws(sealed: &SealedManifest, query: &AccessQuery) -> u8 {
    sealed.switches_that(|switch| match query {
        AccessQuery::Verb(verb) => switch.is_thrown_by_calling(verb),
        AccessQuery::Path(path, need) => {
            need.intersects(Rights::READ | Rights::MAP | Rights::EXEC)
                && switch.is_thrown_by_reading(&Subject::path(path))
                && !path.is_dir()
        }
        AccessQuery::Connect(target) => parse_destination(target)
            .is_ok_and(|(_, host, port)| switch.is_thrown_by_connecting(&Origin { host, port, secure: false })),
        AccessQuery::Request(method, url) => {
            Target::parse(url).is_ok_and(|target| switch.is_thrown_by_request(method, &target))
        }
        _ => false,
    })
}

/// Returns `evaluator` for a process with these layers of `[[programs]]`, once the switches in `thrown` are thrown.
pub fn narrowed(evaluator: &Evaluator, programs: u8, thrown: u8) -> Result<Evaluator, Error> {
    let cause = |index: usize| (thrown >> index & 1 != 0).then(|| "its switch was thrown".to_owned());
    evaluator.narrowed(programs, &(0..evaluator.sealed().switches.len()).map(cause).collect::<Vec<_>>())
}
