//! The host's policy: the floor and the ceiling that apply to every run.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use agsh_base::binary::Binary;
use agsh_base::home::Home;
use agsh_sys::path::normalize;

use crate::error::Error;
use crate::host::links::Links;
use crate::host::{linked, listeners};
use crate::model::ceiling::Ceiling;
use crate::model::egress::EgressSettings;
use crate::model::limits::Limit;
use crate::model::pattern::{PathVariables, Pattern};
use crate::model::rules::{Author, Kind, List, Rule, denies_at_least};
use crate::model::sealed::SealedManifest;
use crate::model::{validate, verbs};
use crate::syntax::document::{Body, HostFile};
use crate::syntax::source::Source;
use crate::syntax::{groups, roles};

const BUILT_IN: &str = include_str!("../../../../../policies/host.toml");

/// The combination of the built-in `host.toml` and the operator's.
#[derive(Debug)]
pub struct Host {
    floors: Vec<(Source, Body)>,
    /// The operator's ceiling. If it limits any list, the role `base` follows it, since no program starts without that
    /// role.
    ceilings: Vec<(Source, Body)>,
    /// The ceiling's patterns with root-owned symlinks resolved, since the grants that they are compared with are
    /// resolved too.
    real_patterns: HashMap<Pattern, Pattern>,
    program: PathBuf,
    pub egress: EgressSettings,
    /// Whether a user who is no approver is kept from answering their runs at the terminal.
    pub approvers_only: bool,
    listeners: Option<List>,
}

impl Host {
    pub fn load(home: &Home) -> Result<Self, Error> {
        let (built_in, HostFile { floor, egress, approvers_only, .. }) = built_in()?.clone();
        let mut host = Self {
            floors: vec![(built_in, floor)],
            ceilings: Vec::new(),
            real_patterns: HashMap::new(),
            program: cli_path()?,
            egress,
            approvers_only,
            listeners: listeners::denies(home)?,
        };
        match Source::read(&home.config.join("host.toml")) {
            Err(Error::Unreadable { cause, .. }) if cause.kind() == ErrorKind::NotFound => {}
            read => host.add_operator_file(read?)?,
        }
        Ok(host)
    }

    fn add_operator_file(&mut self, source: Source) -> Result<(), Error> {
        let HostFile { floor, ceiling, egress, approvers_only } = source.host()?;
        self.egress = egress;
        self.approvers_only = approvers_only;
        // Expand with placeholder variables to report mistakes now. Patterns without variables already get their final
        // form.
        let placeholder = Path::new("/nonexistent");
        let places = PathVariables { workspace: placeholder, home: placeholder, git_dir: None };
        List::all_in(&source, &floor, Author::Host, &places)?;
        self.floors.push((source.clone(), floor));
        let limits_a_list = !ceiling.lists.is_empty();
        self.ceilings.push((source, ceiling));
        if limits_a_list && let Some(base) = roles::shipped("base") {
            let body = base.manifest()?;
            self.ceilings.push((base, body));
        }
        let mut links = Links::default();
        for list in self.ceiling_lists(&places)? {
            for pattern in list.patterns().chain(list.carved()) {
                if let Some(real) = links.trusted(pattern)
                    && real != *pattern
                {
                    self.real_patterns.insert(pattern.clone(), real);
                }
            }
        }
        Ok(())
    }

    /// Validates `sealed`, adds any missing floor and guard lists, and applies the ceiling. It trusts nothing in
    /// `sealed`, and accesses no file.
    pub fn apply_host_policy(&self, sealed: &mut SealedManifest, user_home: &Path, home: &Home) -> Result<(), Error> {
        validate::check(sealed)?;
        let user_home = normalize(user_home);
        validate::check_path("the user's home directory", &user_home)?;
        let floor =
            self.floor(&PathVariables { workspace: &sealed.workspace, home: &user_home, git_dir: None }, home)?;
        for list in floor.into_iter().chain(groups::lists(&sealed.workspace, &user_home)?) {
            if !sealed.lists.iter().any(|held| denies_at_least(held, &list)) {
                sealed.lists.push(list);
            }
        }
        self.apply_ceiling(sealed, &user_home, home)
    }

    /// Caps the limits and verbs of `sealed`, and checks it against the ceiling. `sealed` must already have the floor's
    /// lists.
    pub fn apply_ceiling(&self, sealed: &mut SealedManifest, user_home: &Path, home: &Home) -> Result<(), Error> {
        for (_, floor) in &self.floors {
            sealed.limits.cap(&floor.limits);
        }
        validate::check(sealed)?;
        sealed.ceiling = None;
        let autonomy = sealed.limits.autonomy();
        let autonomy = self.ceilings.first().map_or(autonomy, |(_, ceiling)| autonomy.min(ceiling.limits.autonomy()));
        sealed.verbs.retain(|verb| verbs::autonomy_for(verb) <= Some(autonomy));
        let Some((source, ceiling)) = self.ceilings.first() else { return Ok(()) };
        check_verbs_and_limits(sealed, source, ceiling)?;
        sealed.limits.cap(&ceiling.limits);
        if !ceiling.lists.is_empty() || ceiling.http.is_some() {
            let mut lists =
                self.ceiling_lists(&PathVariables { workspace: &sealed.workspace, home: user_home, git_dir: None })?;
            lists.extend(self.own_grants(home));
            lists.push(Self::trust_grant(home));
            let ceiling =
                Ceiling::new(source.name.clone(), ceiling.lists.keys().copied().collect(), lists, ceiling.http.clone());
            linked::keep_within(sealed, |program, rights| ceiling.allows_path(program, rights));
            ceiling.check(sealed)?;
            sealed.ceiling = Some(ceiling);
        }
        Ok(())
    }

    /// Checks whether a live run may be widened to `sealed`. This trusts the manifest's home directory, so the enforcer
    /// checks again with the one from the user's account.
    pub fn check_ceiling(&self, sealed: &mut SealedManifest, home: &Home) -> Result<(), Error> {
        self.apply_host_policy(sealed, &sealed.home.clone(), home)
    }

    /// Returns the deny lists that every run gets. Symlinks in them are not resolved.
    pub fn floor(&self, places: &PathVariables, home: &Home) -> Result<Vec<List>, Error> {
        let places = PathVariables { git_dir: None, ..*places };
        let mut lists = Vec::new();
        for (source, floor) in &self.floors {
            lists.extend(List::all_in(source, floor, Author::Host, &places)?);
        }
        lists.extend(self.listeners.clone());
        let state = Rule::built_in(&home.state, "agsh's log and state are out of every run's reach");
        let settings = Rule::built_in(&home.settings(), "it can hold a collector's password");
        let runtime = Rule::built_in(&home.runtime, "a run reaches agsh only through the agent door");
        let config = Rule::built_in(&home.config, "a run may not change the host's policy");
        let mut open = vec![
            Rule::built_in(&home.agent_socket(), "the agent door"),
            Rule::built_in(&home.spawn_socket(), "for children"),
            Rule::built_in(&home.trust(), "certificates"),
        ];
        for rule in &mut open {
            rule.text.insert(0, '!');
        }
        let changes = home.all_changes().map(|path| Rule::built_in(&path, "the copies from which changes are undone"));
        lists.extend([
            List::new(Kind::Deny, Author::BuiltIn, [state, settings].into_iter().chain(changes).collect()),
            List { carve_outs: open, ..List::new(Kind::Deny, Author::BuiltIn, vec![runtime.clone()]) },
            List::new(Kind::DenyWrite, Author::BuiltIn, vec![config, runtime]),
        ]);
        Ok(lists)
    }

    /// Returns the built-in grants that every run needs in order to use the verbs.
    pub fn own_grants(&self, home: &Home) -> [List; 3] {
        let grant = |kind, path: &Path, reason| List::new(kind, Author::BuiltIn, vec![Rule::built_in(path, reason)]);
        [
            grant(Kind::Exec, &self.program, "the worker and `agsh mcp` run inside the sandbox"),
            grant(Kind::Unix, &home.agent_socket(), "verbs are called through the agent door"),
            grant(Kind::Unix, &home.spawn_socket(), "the enforcer starts children for a run that may have them"),
        ]
    }

    /// Updates the built-in exec grant of a stored manifest, since agsh may have moved after the manifest was sealed.
    pub fn renew_own_grants(&self, sealed: &mut SealedManifest, home: &Home) {
        for list in sealed.lists.iter_mut().filter(|list| (list.kind, list.author) == (Kind::Exec, Author::BuiltIn)) {
            [*list, _, _] = self.own_grants(home);
        }
        if let Some(engine) = &mut sealed.engine {
            self.renew_own_grants(engine, home);
        }
    }

    /// Returns the built-in grant to read the certificates of the run's proxy.
    pub fn trust_grant(home: &Home) -> List {
        List::new(
            Kind::Read,
            Author::BuiltIn,
            vec![Rule::built_in(&home.trust(), "programs must trust the run's proxy")],
        )
    }

    pub fn allows_verb(&self, verb: &str) -> bool {
        let listed = self.ceilings.first().and_then(|(_, ceiling)| ceiling.verbs.as_ref());
        listed.is_none_or(|verbs| verbs.iter().any(|listed| listed == verb))
    }

    fn ceiling_lists(&self, places: &PathVariables) -> Result<Vec<List>, Error> {
        let mut lists = Vec::new();
        for (source, body) in &self.ceilings {
            lists.extend(List::all_in(source, body, Author::Host, places)?);
        }
        lists.retain(|list| (list.kind.grants() && list.kind != Kind::Private) || list.kind == Kind::Unguard);
        for rule in lists.iter_mut().flat_map(|list| list.rules.iter_mut().chain(&mut list.carve_outs)) {
            let real: Vec<_> = rule.patterns.iter().filter_map(|pattern| self.real_patterns.get(pattern)).collect();
            rule.patterns.extend(real.into_iter().cloned());
        }
        Ok(lists)
    }
}

/// Returns the built-in `host.toml`. Every start needs it, so it is parsed only once per process.
fn built_in() -> Result<&'static (Source, HostFile), Error> {
    static READ: OnceLock<(Source, HostFile)> = OnceLock::new();
    if let Some(read) = READ.get() {
        return Ok(read);
    }
    let source = Source::new("policies/host.toml".into(), BUILT_IN);
    let file = source.host()?;
    Ok(READ.get_or_init(|| (source, file)))
}

fn check_verbs_and_limits(sealed: &SealedManifest, source: &Source, ceiling: &Body) -> Result<(), Error> {
    let above =
        |rule, example, key| Error::AboveCeiling { rule, example, ceiling: format!("{key} in {}", source.name) };
    if let Some(allowed) = &ceiling.verbs
        && let Some(verb) = sealed.verbs.iter().find(|verb| !allowed.contains(verb))
    {
        return Err(above(format!("verbs \"{verb}\""), format!("calls of {verb}"), "ceiling.verbs".to_owned()));
    }
    for limit in Limit::ALL {
        if let Some(asked) = sealed.limits.get(limit)
            && let Some(most) = ceiling.limits.get(limit)
            && asked > most
        {
            let key = limit.key();
            let asked = limit.show(asked);
            let most = limit.show(most);
            return Err(above(format!("{key} = {asked}"), format!("more than {most}"), format!("ceiling.{key}")));
        }
    }
    Ok(())
}

fn cli_path() -> Result<PathBuf, Error> {
    let path = Binary::Cli.path().map_err(|cause| Error::unreadable(Path::new("/proc/self/exe"), cause))?;
    validate::check_path("the path of agsh", &path)?;
    Ok(path)
}
