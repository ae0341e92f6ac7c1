//! Parses, checks and describes a live run's request for more rights.

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_patterns::address::parse_request;
use agsh_patterns::pattern::{PathVariables, Pattern};
use serde_json::{Map, Value};

use crate::error::Error;
use crate::evaluate::decision::{Decision, quote};
use crate::evaluate::evaluator::{Access, Evaluator};
use crate::host::links::Links;
use crate::model::effect::Effect;
use crate::model::grant::{RequestedRights, literal_name};
use crate::model::rules::{Author, Kind, List, Rule};
use crate::model::sealed::SealedManifest;
use crate::model::tool_servers::split_tool_verb;
use crate::model::{validate, verbs};
use crate::subset::manifest::find_counterexample;
use crate::syntax::source::Source;

/// The limits on a request's size. The approver must be able to read all of it.
const MAX_RIGHTS: usize = 32;

const MAX_REQUEST_BYTES: usize = 8 << 10;

const KEYS: &str =
    "verbs, fs.read, fs.list, fs.write, exec.allow, exec.libraries, net.connect, net.listen, net.unix and net.http";

impl RequestedRights {
    /// Parses a request, which has the structure of a manifest. Its rules are cited as coming from `origin`.
    pub fn parse(
        manifest: &Map<String, Value>,
        command: Vec<String>,
        sealed: &SealedManifest,
        origin: &str,
    ) -> Result<Self, Error> {
        let source = Source::from_json(manifest)?;
        if Value::from(manifest.clone()).to_string().len() > MAX_REQUEST_BYTES {
            return Err(Error::Invalid(format!("a request may have {MAX_REQUEST_BYTES} bytes; ask for less")));
        }
        let body = source.manifest()?;
        let is_known = |key: &String| ["version", "verbs", "fs", "exec", "net"].contains(&key.as_str());
        if !manifest.keys().all(is_known) || body.lists.keys().any(|kind| !kind.grants() || *kind == Kind::Private) {
            return Err(Error::Invalid(format!("a request can hold only {KEYS}")));
        }
        let git_dir = sealed.workspace.join(".git");
        let places = PathVariables { workspace: &sealed.workspace, home: &sealed.home, git_dir: Some(&git_dir) };
        let mut lists = List::all_in(&source, &body, Author::Manifest, &places)?;
        let mut links = Links::default();
        validate::check_size(&lists)?;
        for list in &mut lists {
            if !list.carve_outs.is_empty() {
                return Err(Error::Invalid("a request cannot carve out with `!`; name just what is needed".into()));
            }
            links.resolve(list, &sealed.workspace);
            // Drop the reasons, or the agent's own words would be shown as if they came from the policy.
            for rule in &mut list.rules {
                rule.origin = origin.into();
                rule.reason = None;
            }
        }
        lists.retain(|list| !list.rules.is_empty());
        let mut http = body.http.unwrap_or_default();
        for rule in &mut http {
            rule.written.origin = origin.into();
            rule.written.reason = None;
        }
        let verbs = body.verbs.unwrap_or_default();
        let names_a_tool = |(name, tool): (&str, &str)| sealed.servers.contains_key(name) && tool != "*";
        if let Some(verb) = verbs.iter().find(|verb| !split_tool_verb(verb).is_none_or(names_a_tool)) {
            return Err(Error::Invalid(format!("{verb} is not one tool of a server that the run has")));
        }
        if !command.is_empty() && !verbs.is_empty() {
            return Err(Error::Invalid("a verb cannot be given to one command; ask for it by itself".into()));
        }
        if command.iter().map(|word| word.len() + 1).sum::<usize>() > MAX_REQUEST_BYTES {
            return Err(Error::Invalid(format!("a command that needs approval may have {MAX_REQUEST_BYTES} bytes")));
        }
        let requested = Self { verbs, http, lists, may_override: true, gives_back: 0, command };
        match requested.lines().len() {
            0 if requested.command.is_empty() => {
                Err(Error::Invalid(format!("the request is empty; it can hold {KEYS}")))
            }
            0..=MAX_RIGHTS => Ok(requested),
            _ => Err(Error::Invalid(format!(
                "a request may ask for {MAX_RIGHTS} rights; name a directory, or ask for less"
            ))),
        }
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

    /// Lists everything that the request would change in `sealed`: each added right, and each overridden deny.
    pub fn rights(&self, sealed: &SealedManifest) -> Vec<String> {
        let mut lines = self.lines();
        lines.extend(sealed.clone().widen(self).into_iter().map(|deny| format!("# overrides {deny}")));
        lines.dedup();
        let given_back = sealed.switches.iter().enumerate().filter(|(index, _)| self.gives_back >> index & 1 != 0);
        lines.extend(
            given_back.map(|(_, switch)| format!("# gives back what the switch at {} has taken", switch.origin)),
        );
        if !self.command.is_empty() {
            lines.insert(0, format!("command = {}", quote(&text::command_line(&self.command))));
        }
        lines
    }

    /// Refuses a request that no approval could satisfy, or that adds nothing to `sealed`.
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
        let is_only_a_command = !self.command.is_empty() && !self.has_rights();
        if self.gives_back == 0 && !is_only_a_command && find_counterexample(evaluator.sealed(), sealed)?.is_none() {
            return Err(Error::Invalid(
                "this would add nothing to what the run holds. Only a new run can see more of a private directory"
                    .into(),
            ));
        }
        Ok(())
    }
}

/// Returns the right that a list of this kind exists to grant, without the rights that it implies.
fn main_right(kind: Kind) -> Rights {
    match kind {
        Kind::Write => Rights::WRITE,
        Kind::Exec => Rights::EXEC,
        kind => {
            let rights = Effect::of(kind).granted.without(Rights::READ);
            if rights == Rights::NONE { Rights::READ } else { rights }
        }
    }
}

/// Evaluates each path, address and name that `rule` gives without wildcards. Wider rules need no check here, because
/// the floor still limits them.
fn samples(evaluator: &Evaluator, kind: Kind, rule: &Rule) -> Vec<Decision> {
    let paths = rule.patterns.iter().filter_map(Pattern::as_literal).map(|path| {
        // An ancestor of a protected path can still be written as a directory.
        if kind == Kind::Write {
            let as_directory = evaluator.decide(&Access::Path { path: path.clone(), need: Rights::WRITE_DIR });
            if as_directory.allowed && !path.is_file() {
                return as_directory;
            }
        }
        evaluator.decide(&Access::Path { path, need: main_right(kind) })
    });
    let blocks = rule.blocks.iter().filter_map(|block| parse_request(&block.to_string(), kind == Kind::Listen).ok());
    let names = rule
        .names
        .iter()
        .filter_map(|own| Some(evaluator.decide_name(&literal_name(own)?, own.protocols, own.range.0)));
    paths.chain(blocks.map(|request| evaluator.decide(&Access::Net(request)))).chain(names).collect()
}
