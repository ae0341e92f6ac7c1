//! The `[ceiling]` of one `host.toml`, before its variables are expanded for a run.

use std::collections::HashMap;
use std::path::Path;

use agsh_policy::error::Error;
use agsh_policy::links::Links;
use agsh_policy::{
    Author, Body, Ceiling, Kind, Limit, List, PathVariables, Pattern, SealedManifest, Source, linked, roles,
};

#[derive(Debug)]
pub(super) struct HostCeiling {
    source: Source,
    body: Body,
    /// The role `base`, which any ceiling on lists allows, since no program starts without it.
    base: Option<(Source, Body)>,
    /// The ceiling's patterns with root-owned symlinks resolved, since the grants that they are compared with are
    /// resolved too.
    real_patterns: HashMap<Pattern, Pattern>,
}

impl HostCeiling {
    pub(super) fn new(source: Source, body: Body) -> Result<Self, Error> {
        let mut ceiling = Self { source, body, base: None, real_patterns: HashMap::new() };
        if !ceiling.body.lists.is_empty()
            && let Some(base) = roles::shipped("base")
        {
            let body = base.manifest()?;
            ceiling.base = Some((base, body));
        }
        // Patterns without variables already get their final form here.
        let mut links = Links::default();
        for list in ceiling.lists(&PathVariables::placeholders())? {
            for pattern in list.patterns().chain(list.carved()) {
                if let Some(real) = links.trusted(pattern)
                    && real != *pattern
                {
                    ceiling.real_patterns.insert(pattern.clone(), real);
                }
            }
        }
        Ok(ceiling)
    }

    pub(super) fn autonomy(&self) -> u64 {
        self.body.limits.autonomy()
    }

    pub(super) fn allows_verb(&self, verb: &str) -> bool {
        self.body.verbs.as_ref().is_none_or(|verbs| lists_verb(verbs, verb))
    }

    /// Caps the limits of `sealed`, and checks it. Returns the expanded ceiling, if that limits any list. `own_grants`
    /// are the built-in grants, which it always allows.
    pub(super) fn apply(
        &self,
        sealed: &mut SealedManifest,
        user_home: &Path,
        own_grants: Vec<List>,
    ) -> Result<Option<Ceiling>, Error> {
        let Self { source, body, .. } = self;
        check_verbs_and_limits(sealed, source, body)?;
        sealed.limits.cap(&body.limits);
        if body.lists.is_empty() && body.http.is_none() {
            return Ok(None);
        }
        let mut lists = self.lists(&PathVariables { workspace: &sealed.workspace, home: user_home, git_dir: None })?;
        lists.extend(own_grants);
        let ceiling =
            Ceiling::new(source.name().into(), body.lists.keys().copied().collect(), lists, body.http.clone());
        linked::keep_within(sealed, |program, rights| ceiling.allows_path(program, rights));
        ceiling.check(sealed)?;
        Ok(Some(ceiling))
    }

    fn lists(&self, places: &PathVariables) -> Result<Vec<List>, Error> {
        let mut lists = List::all_in(&self.source, &self.body, Author::Host, places)?;
        if let Some((source, body)) = &self.base {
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

fn lists_verb(listed: &[String], verb: &str) -> bool {
    listed.iter().any(|listed| listed.strip_suffix('*').map_or(listed == verb, |server| verb.starts_with(server)))
}

fn check_verbs_and_limits(sealed: &SealedManifest, source: &Source, ceiling: &Body) -> Result<(), Error> {
    let above =
        |rule, example, key| Error::AboveCeiling { rule, example, ceiling: format!("{key} in {}", source.name()) };
    if let Some(allowed) = &ceiling.verbs
        && let Some(verb) =
            sealed.verbs.iter().cloned().chain(sealed.tool_verbs()).find(|verb| !lists_verb(allowed, verb))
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
