//! Rights that a live run asks for, and holds for a time.

use agsh_common::rights::Rights;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::address::{self, parse_destination, parse_request};
use crate::decision::{Decision, quote};
use crate::effect::Effect;
use crate::error::Error;
use crate::evaluator::{Access, Evaluator};
use crate::http::HttpRule;
use crate::links::Links;
use crate::names::{HostName, NameRule};
use crate::pattern::{Pattern, Places, Subject};
use crate::rules::{Author, Kind, List, Rule};
use crate::sealed::SealedManifest;
use crate::source::Source;
use crate::subset::find_counterexample;
use crate::target::{Endpoint, Target};
use crate::{validate, verbs};

/// A person must be able to read all of a request before they approve it.
const MAX_RIGHTS: usize = 32;
const MAX_WISH_BYTES: usize = 8 << 10;
const KEYS: &str =
    "verbs, fs.read, fs.list, fs.write, exec.allow, exec.libraries, net.connect, net.listen, net.unix and net.http";

/// Only grants, with variables filled in and links followed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestedRights {
    pub verbs: Vec<String>,
    pub http: Vec<HttpRule>,
    pub lists: Vec<List>,
    /// It was asked for, and is not a part of a manifest, where a deny beats it.
    may_override: bool,
}

/// Times are by `CLOCK_BOOTTIME`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// That of its request.
    pub id: String,
    pub wish: RequestedRights,
    pub since_nanos: u64,
    pub until_nanos: u64,
    /// It lasts only as long as the run's parent holds the same.
    pub from_parent: bool,
    /// It was ended before its time.
    pub revoked: bool,
}

impl Grant {
    pub fn holds_at(&self, nanos: u64) -> bool {
        (self.since_nanos..self.until_nanos).contains(&nanos)
    }
}

impl RequestedRights {
    /// `manifest` is shaped like the file. Its rules are cited as `origin`.
    pub fn parse(manifest: &Map<String, Value>, sealed: &SealedManifest, origin: &str) -> Result<Self, Error> {
        let source = Source::of_json(manifest)?;
        if Value::from(manifest.clone()).to_string().len() > MAX_WISH_BYTES {
            return Err(Error::Invalid(format!("a request may have {MAX_WISH_BYTES} bytes; ask for less")));
        }
        let body = source.manifest()?;
        let is_known = |key: &String| ["version", "verbs", "fs", "exec", "net"].contains(&key.as_str());
        if !manifest.keys().all(is_known) || body.lists.keys().any(|kind| !kind.grants() || *kind == Kind::Private) {
            return Err(Error::Invalid(format!("a request can hold only {KEYS}")));
        }
        let git_dir = sealed.workspace.join(".git");
        let places = Places { workspace: &sealed.workspace, home: &sealed.home, git_dir: Some(&git_dir) };
        let (mut lists, mut links) = (List::all_in(&source, &body, Author::Manifest, &places)?, Links::default());
        validate::check_size(&lists)?;
        for list in &mut lists {
            if !list.carve_outs.is_empty() {
                return Err(Error::Invalid("a request cannot carve out with `!`; name just what is needed".into()));
            }
            links.resolve(list, &sealed.workspace);
            // A reason here would be the agent's words, passing for the policy's.
            list.rules.iter_mut().for_each(|rule| (rule.origin, rule.reason) = (origin.into(), None));
        }
        lists.retain(|list| !list.rules.is_empty());
        let mut http = body.http.unwrap_or_default();
        for rule in &mut http {
            (rule.written.origin, rule.written.reason) = (origin.into(), None);
        }
        let wish = Self { verbs: body.verbs.unwrap_or_default(), http, lists, may_override: true };
        match wish.lines().len() {
            0 => Err(Error::Invalid(format!("the request is empty; it can hold {KEYS}"))),
            1..=MAX_RIGHTS => Ok(wish),
            _ => Err(Error::Invalid(format!(
                "a request may ask for {MAX_RIGHTS} rights; name a directory, or ask for less"
            ))),
        }
    }

    /// The broker holds a run to its verbs and HTTP rules by itself.
    pub fn needs_the_kernel(&self) -> bool {
        !self.lists.is_empty()
    }

    fn lines(&self) -> Vec<String> {
        let mut lines: Vec<_> = self.verbs.iter().map(|verb| format!("verbs = [{}]", quote(verb))).collect();
        for list in &self.lists {
            let entries = list.patterns().map(ToString::to_string).chain(list.blocks().map(ToString::to_string));
            let entries =
                entries.chain(list.carved().map(|pattern| format!("!{pattern}"))).chain(list.names().concat());
            lines.extend(entries.map(|entry| format!("{} = [{}]", list.kind.key(), quote(&entry))));
        }
        lines.extend(self.http.iter().map(|rule| format!("net.http = [{}]", quote(&rule.describe()))));
        lines.sort();
        lines.dedup();
        lines
    }

    /// All that it would change for `sealed`: each right, and each deny that would give way.
    pub fn rights(&self, sealed: &SealedManifest) -> Vec<String> {
        let mut lines = self.lines();
        lines.extend(sealed.clone().widen(self).into_iter().map(|deny| format!("# overrides {deny}")));
        lines.dedup();
        lines
    }

    /// Refuses what no approval could give, and what `sealed` has already.
    pub fn check(&self, sealed: &SealedManifest) -> Result<(), Error> {
        let evaluator = Evaluator::new(sealed.widened([self]))?;
        for (kind, rule) in self.lists.iter().flat_map(|list| list.rules.iter().map(|rule| (list.kind, rule))) {
            if let Some(refusal) = samples(&evaluator, kind, rule).into_iter().find(|decision| decision.by_deny) {
                return Err(Error::Invalid(format!("no approval can give this: {}", refusal.message)));
            }
        }
        if let Some(verb) = self.verbs.iter().find(|verb| verbs::autonomy_for(verb) > Some(sealed.limits.autonomy())) {
            return Err(Error::Invalid(format!("{verb} takes more autonomy than the run has")));
        }
        find_counterexample(evaluator.sealed(), sealed)?.map(drop).ok_or_else(|| {
            Error::Invalid(
                "this would add nothing to what the run holds. Only a new run can see more of a private directory"
                    .into(),
            )
        })
    }
}

/// The rights that a list is for, without those that come along with them.
fn main_right(kind: Kind) -> Rights {
    match kind {
        Kind::Write => Rights::WRITE,
        Kind::Exec => Rights::EXEC,
        kind => Some(Effect::of(kind).granted.without(Rights::READ))
            .filter(|rights| *rights != Rights::NONE)
            .unwrap_or(Rights::READ),
    }
}

fn literal_name(rule: &NameRule) -> Option<HostName> {
    HostName::parse(&rule.pattern.to_string()).ok()
}

/// What `evaluator` says of each thing that `rule` names outright. A wider rule is still cut by the floor.
fn samples(evaluator: &Evaluator, kind: Kind, rule: &Rule) -> Vec<Decision> {
    let paths = rule.patterns.iter().filter_map(Pattern::as_literal).map(|path| {
        // A name on the way to something protected can still be a directory.
        let as_directory = (kind == Kind::Write)
            .then(|| evaluator.decide(&Access::Path { path: path.clone(), need: Rights::WRITE_DIR }));
        as_directory
            .filter(|decision| decision.allowed && !path.is_file())
            .unwrap_or_else(|| evaluator.decide(&Access::Path { path, need: main_right(kind) }))
    });
    let blocks = rule.blocks.iter().filter_map(|block| parse_request(&block.to_string(), kind == Kind::Listen).ok());
    let names = rule
        .names
        .iter()
        .filter_map(|own| Some(evaluator.decide_name(&literal_name(own)?, own.protocols, own.range.0)));
    paths.chain(blocks.map(|request| evaluator.decide(&Access::Net(request)))).chain(names).collect()
}

impl SealedManifest {
    /// What the run may do while it holds `wishes`.
    #[must_use]
    pub fn widened<'a>(&self, wishes: impl IntoIterator<Item = &'a RequestedRights>) -> Self {
        let mut sealed = self.clone();
        for wish in wishes {
            sealed.widen(wish);
        }
        sealed
    }

    /// Returns the denies that gave way.
    fn widen(&mut self, wish: &RequestedRights) -> Vec<String> {
        self.verbs = verbs::names()
            .map(String::from)
            .filter(|verb| self.verbs.contains(verb) || wish.verbs.contains(verb))
            .collect();
        self.http.extend(wish.http.iter().cloned());
        let mut lifted = Vec::new();
        let overriding = wish.lists.iter().filter(|_| wish.may_override);
        for (kind, rule) in overriding.flat_map(|list| list.rules.iter().map(|rule| (list.kind, rule))) {
            for pattern in &rule.patterns {
                self.lift_path(kind, &Rule { patterns: vec![pattern.clone()], ..rule.clone() }, &mut lifted);
            }
            self.lift_addresses(rule, &mut lifted);
        }
        self.lists.extend(wish.lists.iter().cloned());
        lifted
    }

    /// A deny of the manifest's, or a guard, gives way to a grant that names a path inside it outright, and only for that
    /// grant's rights. So an approval of a directory never opens the `.env` within it.
    fn lift_path(&mut self, kind: Kind, wanted: &Rule, lifted: &mut Vec<String>) {
        // A grant of a private directory does not reach the host's files in it, so neither may this.
        let Some(path) =
            wanted.patterns.first().and_then(Pattern::as_literal).filter(|path| !self.private.contains(path))
        else {
            return;
        };
        let (subject, mut added) = (Subject::path(&path), Vec::new());
        let may_unguard = self.ceiling.as_ref().is_none_or(|ceiling| ceiling.allows_unguard(&subject));
        let gives_way = |list: &List| list.author == Author::Manifest || (list.author.is_guard() && may_unguard);
        for list in self.lists.iter_mut().filter(|list| gives_way(list) && !list.carves_out(&subject)) {
            let still_denied: &[Kind] = match (list.kind, kind) {
                (Kind::Deny, Kind::Read) => &[Kind::DenyWrite, Kind::ExecDeny, Kind::NetDeny],
                (Kind::Deny, Kind::Write) => &[Kind::ExecDeny, Kind::NetDeny],
                (Kind::Deny, Kind::Exec) => &[Kind::DenyWrite, Kind::NetDeny],
                (Kind::Deny, Kind::Unix) => &[Kind::DenyWrite, Kind::ExecDeny],
                (Kind::DenyWrite | Kind::RestoreOnly | Kind::NoRemove, Kind::Write)
                | (Kind::ExecDeny, Kind::Exec)
                | (Kind::NetDeny, Kind::Unix) => &[],
                _ => continue,
            };
            let mut rules = Vec::new();
            for rule in &mut list.rules {
                let patterns: Vec<_> =
                    rule.patterns.extract_if(.., |pattern| pattern.compare(&subject).covered).collect();
                rules.extend((!patterns.is_empty()).then(|| Rule { patterns, ..rule.clone() }));
            }
            let Some(first) = rules.first() else { continue };
            let rest = Rule { patterns: wanted.patterns.clone(), ..first.clone() };
            added.extend(still_denied.iter().map(|&kind| List::new(kind, list.author, vec![rest.clone()])));
            lifted.extend(rules.iter().map(|rule| explain(rule, list.kind)));
            added.push(List {
                rules,
                carve_outs: [&list.carve_outs[..], std::slice::from_ref(wanted)].concat(),
                ..list.clone()
            });
        }
        self.lists.extend(added);
    }

    /// The same for an address or a name that lies wholly inside a deny.
    fn lift_addresses(&mut self, wanted: &Rule, lifted: &mut Vec<String>) {
        for list in self.lists.iter_mut().filter(|list| (list.kind, list.author) == (Kind::NetDeny, Author::Manifest)) {
            for rule in &mut list.rules {
                let is_inside = |block: &&address::Block| {
                    address::subtract(vec![**block], &rule.blocks).is_some_and(|rest| rest.is_empty())
                };
                let holes: Vec<_> = wanted.blocks.iter().filter(is_inside).collect();
                let denies = |name: &&NameRule| {
                    literal_name(name).is_some_and(|literal| {
                        rule.names
                            .iter()
                            .any(|own| own.pattern.matches(&literal) && name.ports().without(&own.ports()).is_empty())
                    })
                };
                let names: Vec<_> = wanted.names.iter().filter(denies).cloned().collect();
                if let Some(rest) = address::subtract(rule.blocks.clone(), holes.iter().copied())
                    .filter(|_| !holes.is_empty() || !names.is_empty())
                {
                    rule.blocks = rest;
                    list.carve_outs.push(Rule { names, blocks: Vec::new(), patterns: Vec::new(), ..wanted.clone() });
                    lifted.push(explain(rule, Kind::NetDeny));
                }
            }
        }
    }
}

fn explain(deny: &Rule, kind: Kind) -> String {
    format!("{}{}", deny.cite(kind), deny.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default())
}

impl Evaluator {
    /// Whether it allows what a denial's `operation` and `target` tell of.
    pub fn allows_again(&self, operation: &str, target: &str) -> bool {
        let path = |need| Some(self.decide(&Access::Path { path: target.into(), need }));
        let decision = match (operation, parse_destination(target)) {
            ("call", _) => return self.sealed().verbs.iter().any(|verb| verb == target),
            ("read", _) => path(Rights::READ),
            ("write", _) => path(Rights::WRITE),
            ("exec", _) => path(Rights::MAP),
            ("unix", _) => target
                .strip_prefix('@')
                .map_or_else(|| path(Rights::UNIX), |name| Some(self.decide(&Access::Abstract(name.into())))),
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
