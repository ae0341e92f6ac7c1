//! Evaluates operations on paths, abstract sockets and addresses. It matches the rules one by one, without a compiled
//! table.

use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};

use agsh_base::text;
use agsh_common::net::NetRequest;
use agsh_common::net::flag::CONNECT;
use agsh_common::rights::Rights;

use crate::error::Error;
use crate::evaluate::advice::{self, Advice};
use crate::evaluate::decision::{Cause, Decision, Query, quote};
pub use crate::evaluate::hits::hits;
use crate::evaluate::hits::{Hit, granting_hit, missing, rights, strongest_hit};
use crate::model::effect::{CHANGE, Conditions, Effect, kind_granting};
use crate::model::http::{HttpRule, HttpRuleSpec};
use crate::model::observing::OBSERVING_ORIGIN;
use crate::model::rules::List;
use crate::model::rules::{Author, Kind};
use crate::model::sealed::SealedManifest;
use crate::model::validate;
use agsh_patterns::pattern::{Pattern, Subject};
use agsh_patterns::{address, glob};

/// An operation that a run might attempt.
#[derive(Clone, Debug)]
pub enum Access {
    /// Using a file. `path` is absolute and contains no symlink.
    Path {
        path: PathBuf,
        need: Rights,
    },
    /// Connecting to an abstract socket. The name is without its leading NUL.
    Abstract(Vec<u8>),
    Net(NetRequest),
}

/// Decides and explains operations under one validated manifest.
#[derive(Clone, Debug)]
pub struct Evaluator {
    sealed: SealedManifest,
    observed: Option<Box<Observed>>,
    /// The layers whose lists are among those of `sealed`, each by its number and with the reason why it holds.
    pub(super) active: Vec<(usize, String)>,
}

/// What an evaluator has besides the rules in force, for a run that observes.
#[derive(Clone, Debug)]
struct Observed {
    manifest: Evaluator,
    /// The rule for a request that only observing lets through. It has no secret.
    any_request: HttpRule,
}

impl Evaluator {
    pub fn new(sealed: SealedManifest) -> Result<Self, Error> {
        validate::check(&sealed)?;
        Ok(Self { sealed, observed: None, active: Vec::new() })
    }

    /// Returns this evaluator with the lists of the `active` layers.
    pub(super) fn with_layers(&self, lists: Vec<List>, active: Vec<(usize, String)>) -> Self {
        let mut narrowed = Self { active, ..self.clone() };
        narrowed.sealed.lists.extend(lists);
        narrowed
    }

    /// Returns the evaluator of [`SealedManifest::in_force`], which says what a run can really do.
    pub fn in_force(sealed: SealedManifest) -> Result<Self, Error> {
        if sealed.observing.is_none() {
            return Self::new(sealed);
        }
        let open = Self::new(sealed.in_force())?;
        let any_request = HttpRule::try_from(HttpRuleSpec {
            origin: OBSERVING_ORIGIN.into(),
            url: "https://**".into(),
            methods: vec!["*".into()],
            ..HttpRuleSpec::default()
        });
        let observed = Observed { manifest: Self::new(sealed)?, any_request: any_request.map_err(Error::Invalid)? };
        Ok(Self { observed: Some(Box::new(observed)), ..open })
    }

    /// If the run observes, returns the evaluator of its manifest, which says what would have been denied.
    pub fn observed(&self) -> Option<&Self> {
        self.observed.as_ref().map(|observed| &observed.manifest)
    }

    pub(crate) fn any_request(&self) -> Option<&HttpRule> {
        self.observed.as_ref().map(|observed| &observed.any_request)
    }

    pub fn sealed(&self) -> &SealedManifest {
        &self.sealed
    }

    pub fn decide(&self, access: &Access) -> Decision {
        match access {
            Access::Path { path, need } => self.decide_aliased(path, &[], *need),
            Access::Abstract(name) => {
                let target = format!("@{}", text::from_bytes(name));
                let entry = format!("@{}", glob::escape(name));
                self.decide_subjects(&[Subject::Abstract(name)], Rights::UNIX, |rights| {
                    self.query(&Subject::Abstract(name), rights, target, entry)
                })
            }
            Access::Net(request) => self.decide_address(request, |_| true),
        }
    }

    /// Decides for a file that is also mounted at `aliases`. As in the kernel, grants on any alias add up, and any deny
    /// wins.
    pub fn decide_aliased(&self, path: &Path, aliases: &[PathBuf], need: Rights) -> Decision {
        self.decide_file(path, aliases, need, false)
    }

    /// Like [`Self::decide_aliased`], for a caller that knows whether `path` is a directory. That affects only the
    /// advice.
    pub fn decide_file(&self, path: &Path, aliases: &[PathBuf], need: Rights, is_directory: bool) -> Decision {
        let paths = std::iter::once(path).chain(aliases.iter().map(PathBuf::as_path).filter(|&alias| alias != path));
        self.decide_subjects(&paths.map(Subject::path).collect::<Vec<_>>(), need, |rights| {
            self.path_query(path, rights, is_directory)
        })
    }

    fn path_query(&self, path: &Path, rights: Rights, is_directory: bool) -> Query {
        let mut query = self.query(&Subject::path(path), rights, text::from_os(path), self.entry(path));
        query.suggested = match advice::for_path(&self.sealed, query.kind, path, is_directory) {
            Advice::Grant { kind, path, is_prefix } => Ok((kind, self.entry(&path) + if is_prefix { "*" } else { "" })),
            Advice::Instead(advice) => Err(advice),
        };
        query
    }

    /// Returns a warning for each of the manifest's own grants that the floor or a guard cancels.
    pub fn cancelled_grants(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for list in self.sealed.lists.iter().filter(|list| list.author == Author::Manifest && list.kind.grants()) {
            let (_, _, right) = kind_granting(Effect::of(list.kind).granted);
            let cancels = |hit: &Hit| {
                let is_vetted = list.kind == Kind::Write
                    && matches!(hit.list.kind, Kind::RestoreOnly | Kind::Vetted)
                    && !hit.effect.is_protected_ancestor()
                    && !hit.rule.text.ends_with("/.git");
                hit.list.author != Author::Manifest && (hit.effect.denied.intersects(right) || is_vetted)
            };
            for rule in list.rules.iter().filter(|rule| !rule.origin.starts_with("policies/")) {
                for (path, _) in rule.patterns.iter().filter_map(Pattern::split) {
                    let Some(hit) = strongest_hit(&hits(&self.sealed, &Subject::path(&path)), cancels) else {
                        continue;
                    };
                    let (what, advice) = if hit.list.author.is_guard() {
                        ("a guard", format!("If the run needs it, add unguard = [{}]", quote(&self.entry(&path))))
                    } else {
                        ("the floor", "No manifest lifts that".into())
                    };
                    let grant = rule.cite(list.kind);
                    let deny = &hit.rule.origin;
                    let reason = hit.rule.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
                    warnings.push(format!(
                        "{grant} gives nothing at {}, because {what} cancels it ({deny}{reason}). {advice}",
                        text::from_os(&path)
                    ));
                }
            }
        }
        warnings.iter().map(|warning| text::printable(warning)).collect()
    }

    /// If [`Self::decide_aliased`] would allow `need`, returns the operation and the granting rule, without the cost of
    /// building a message.
    pub fn cite_grant(&self, aliases: &[PathBuf], need: Rights) -> Option<(&'static str, String)> {
        let hits: Vec<Hit> = aliases.iter().flat_map(|alias| hits(&self.sealed, &Subject::path(alias))).collect();
        if missing(&hits, need) != Rights::NONE {
            return None;
        }
        let hit = granting_hit(&hits, need)?;
        Some((kind_granting(need).1, hit.rule.cite(hit.list.kind)))
    }

    pub fn rights(&self, path: &Path) -> Rights {
        rights(&hits(&self.sealed, &Subject::path(path)))
    }

    /// Whether a rule of this kind covers `path`.
    pub fn is_under(&self, kind: Kind, path: &Path) -> bool {
        let hits = hits(&self.sealed, &Subject::path(path));
        hits.iter().any(|hit| hit.list.kind == kind && hit.effect == Effect::of(kind))
    }

    /// Returns the denial for a host file that the run cannot see, because it has a private copy of `dir`.
    pub fn decide_hidden(&self, path: &Path, dir: &Path, need: Rights) -> Decision {
        let subject = Subject::path(path);
        let mut unmasked = self.sealed.clone();
        unmasked.kept.push(path.into());
        let hits = hits(&unmasked, &subject);
        let cause = restriction(&hits, need).unwrap_or(Cause::Hidden(text::from_os(dir)));
        self.path_query(path, need, false).into_decision(&cause, false)
    }

    /// Decides for a path as seen from outside the run. A grant of the run's private `/tmp` does not cover the host's.
    pub fn decide_on_host(&self, path: &Path, need: Rights) -> Decision {
        match self.sealed.private_dir_of(path) {
            Some(dir) => self.decide_hidden(path, dir, need),
            None => self.decide_aliased(path, &[], need),
        }
    }

    /// Decides for a run without a mount namespace of its own. Every file in a private directory is then the host's,
    /// except those in `temporary`.
    pub fn decide_unmounted(&self, path: &Path, temporary: &Path, need: Rights) -> Decision {
        if path.starts_with(temporary) {
            return self.decide_aliased(path, &[], need);
        }
        let mut decision = self.decide_on_host(path, need);
        if !decision.by_deny && [path, temporary].iter().all(|path| self.sealed.private_dir_of(path).is_some()) {
            decision.message = format!("{} Temporary files go in {}.", decision.message, temporary.display());
        }
        decision
    }

    /// Returns the rights that [`Self::decide_unmounted`] allows, without the cost of explaining them.
    pub fn rights_unmounted(&self, path: &Path, temporary: &Path) -> Rights {
        let is_hidden = self.sealed.private_dir_of(path).is_some() && !path.starts_with(temporary);
        if is_hidden { Rights::NONE } else { self.rights(path) }
    }

    /// Returns the text of a rule for only `path`, using `${workspace}` or `~` where possible.
    fn entry(&self, path: &Path) -> String {
        let escape = |path: &Path| glob::escape(path.as_os_str().as_bytes());
        let roots = [("${workspace}", &self.sealed.workspace), ("~", &self.sealed.home)];
        let mut roots = roots.into_iter().filter(|(_, root)| root.parent().is_some());
        match roots.find_map(|(variable, root)| Some((variable, path.strip_prefix(root).ok()?))) {
            Some((variable, rest)) if rest.as_os_str().is_empty() => variable.into(),
            Some((variable, rest)) => format!("{variable}/{}", escape(rest)),
            None => escape(path),
        }
    }

    fn query(&self, subject: &Subject, rights: Rights, target: String, entry: String) -> Query {
        let (kind, operation, _) = kind_granting(rights);
        let granted = Effect::of(kind).granted;
        let within_ceiling = self.sealed.ceiling.as_ref().is_none_or(|ceiling| ceiling.allows_path(subject, granted));
        let may_unguard = self.sealed.ceiling.as_ref().is_none_or(|ceiling| ceiling.allows_unguard(subject));
        Query { within_ceiling, may_unguard, ..Query::new(operation, target, kind, entry) }
    }

    fn decide_subjects(&self, subjects: &[Subject], need: Rights, query: impl FnOnce(Rights) -> Query) -> Decision {
        let hits: Vec<Hit> = subjects.iter().flat_map(|subject| hits(&self.sealed, subject)).collect();
        let missing = missing(&hits, need);
        if missing == Rights::NONE {
            return query(need).into_decision(&Cause::Granted(granting_hit(&hits, need)), false);
        }
        let query = query(missing);
        let quiet = hits.iter().any(|hit| hit.list.kind.key().strip_prefix("quiet.") == Some(query.operation));
        query.into_decision(&restriction(&hits, missing).unwrap_or(Cause::NoGrant), quiet)
    }

    /// Decides for an address, using only the lists whose kind is `considered`.
    pub(crate) fn decide_address(&self, request: &NetRequest, considered: fn(Kind) -> bool) -> Decision {
        let (kind, quiet, operation) = if request.flags & CONNECT == 0 {
            (Kind::Listen, Kind::QuietListen, "listen")
        } else {
            (Kind::Connect, Kind::QuietConnect, "connect")
        };
        let rules = self
            .sealed
            .lists
            .iter()
            .filter(|list| considered(list.kind))
            .flat_map(|list| list.rules.iter().map(move |rule| (list, rule)));
        let hits: Vec<Hit> = rules
            .filter(|(_, rule)| rule.blocks.iter().any(|block| block.contains(request)))
            .map(|(list, rule)| Hit { list, rule, effect: Effect::default() })
            .collect();
        let cause = if let Some(deny) = strongest_hit(&hits, |hit| hit.list.kind.restricts()) {
            Cause::Denied(deny)
        } else if let Some(grant) = hits.iter().rfind(|hit| hit.list.kind.grants()) {
            Cause::Granted(Some(*grant))
        } else {
            Cause::NoGrant
        };
        let within_ceiling = self.sealed.ceiling.as_ref().is_none_or(|ceiling| ceiling.allows_address(request));
        let target = address::describe(request);
        // In a rule, a bare `0.0.0.0` or `[::]` would cover every address, so add a full-length prefix.
        let entry = match target.rsplit_once(':') {
            Some((host, port)) if request.address.is_any() => {
                format!("{host}/{}:{port}", if request.address.is_v4() { 32 } else { 128 })
            }
            _ => target.clone(),
        };
        let query = Query { within_ceiling, ..Query::new(operation, target, kind, entry) };
        query.into_decision(&cause, hits.iter().any(|hit| hit.list.kind == quiet))
    }
}

/// Returns the cause if a rule removes some of the `missing` rights, or `None` if they were simply never granted.
fn restriction<'a>(hits: &[Hit<'a>], missing: Rights) -> Option<Cause<'a>> {
    let is_granted = hits.iter().any(|hit| hit.effect.granted.contains(missing));
    let under = |condition, removed| {
        if missing.intersects(removed) {
            strongest_hit(hits, |hit| hit.effect.conditions.contains(condition))
        } else {
            None
        }
    };
    if let Some(deny) = strongest_hit(hits, |hit| hit.effect.denied.intersects(missing)) {
        return Some(Cause::Denied(deny));
    }
    if !is_granted {
        return None;
    }
    let is_vetted =
        |hit: &Hit| hit.effect.conditions.contains(Conditions::VETTED) && !hit.effect.is_protected_ancestor();
    if missing.contains(Rights::WRITE)
        && let Some(hit) = strongest_hit(hits, is_vetted)
    {
        return Some(if hit.list.kind == Kind::Vetted { Cause::Vetted(hit) } else { Cause::Denied(hit) });
    }
    if let Some(hit) = under(Conditions::WRITE_ONCE, CHANGE).or_else(|| under(Conditions::NO_REMOVE, Rights::REMOVE)) {
        return Some(Cause::Denied(hit));
    }
    under(Conditions::DIRECTORY_ONLY, Rights::WRITE).map(Cause::DirectoryOnly)
}
