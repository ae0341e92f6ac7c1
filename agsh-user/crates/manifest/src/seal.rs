//! Seals a manifest: merges it with its roles, the floor and the guards, and resolves its paths as the run's user.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use agsh_base::home::{Home, USER_CONFIG};
use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_git::repository;
use agsh_host::Host;
use agsh_policy::command::Word;
use agsh_policy::error::Error;
use agsh_policy::http::placeholder;
use agsh_policy::links::real_path;
use agsh_policy::{
    Author, Body, Evaluator, HttpRule, Kind, Limits, Links, List, Observing, PathVariables, Pattern, Place, Roles,
    Rule, SealedManifest, Source, Survey, linked, resolve_layers, split_tool_verb, validate, verbs,
};
use agsh_sys::path::normalize;

use crate::files::{CACHE_VARIABLE, Files, Request};
use crate::{guards, servers};

/// Seals a manifest, and returns it with its warnings.
pub fn seal(request: &Request, home: &Home) -> Result<(SealedManifest, Vec<String>), Error> {
    seal_files(request, Files::load(request, home)?, home, None)
}

/// Like [`seal`], for files that are already loaded. If none has a `verbs` key, the default verbs are limited to
/// `offered`.
pub fn seal_files(
    request: &Request,
    files: Files,
    home: &Home,
    offered: Option<&[String]>,
) -> Result<(SealedManifest, Vec<String>), Error> {
    let host = Host::load(home)?;
    let limits = files.limits();
    let observing = files.observing;
    let files: Vec<_> = files.roles.into_iter().chain(files.manifest).collect();
    let (mut sealed, mut warnings) = resolve(request, &files, limits, &host, home, offered, observing)?;
    // Only a child is offered verbs, and only a child can use a server that it does not define.
    if offered.is_none() {
        servers::check_defined(&sealed.servers)?;
    }
    for (name, server) in sealed.servers.iter_mut().filter(|(_, server)| matches!(server.place, Place::Local(_))) {
        let files = server_files(&files, name, home)?;
        let (rights, more) = resolve(request, &files, sealed.limits.clone(), &host, home, Some(&[]), observing)?;
        server.uses_secret = rights.acts_with_a_secret();
        sealed.server_rights.insert(name.clone(), rights);
        warnings.extend(more.into_iter().filter(|warning| !warnings.contains(warning)).collect::<Vec<_>>());
    }
    if offered.is_none() {
        servers::check_code(&sealed)?;
    }
    if let Some(files) = engine_files(&files, &sealed, home)? {
        let (mut engine, more) = resolve(request, &files, sealed.limits.clone(), &host, home, Some(&[]), observing)?;
        engine.env_set = sealed.env_set.clone().into_iter().chain(engine.env_set).collect();
        sealed.engine = Some(Box::new(engine));
        warnings.extend(more.into_iter().filter(|warning| !warnings.contains(warning)).collect::<Vec<_>>());
    }
    Ok((sealed, warnings))
}

/// Builds one sealed manifest from parsed files: either the run's own manifest or that of its engine.
fn resolve(
    request: &Request,
    files: &[(Source, Body)],
    limits: Limits,
    host: &Host,
    home: &Home,
    offered: Option<&[String]>,
    observing: Option<Observing>,
) -> Result<(SealedManifest, Vec<String>), Error> {
    let workspace = real_workspace(request.workspace)?;
    let tilde = normalize(request.tilde);
    let user_home = normalize(request.user_home);
    validate::check_path("the home directory", &tilde)?;
    validate::check_path("the user's home directory", &user_home)?;
    let repository = repository::discover(&workspace, &[&tilde, &user_home]);
    let git_dir = repository.as_ref().map_or_else(|| workspace.join(".git"), |repository| repository.git_dir.clone());
    let places = PathVariables { workspace: &workspace, home: &tilde, git_dir: Some(&git_dir) };

    let mut links = Links::default();
    let mut lists = Vec::new();
    for (source, body) in files {
        lists.extend(List::all_in(source, body, Author::Manifest, &places)?);
        validate::check_size(&lists)?;
    }
    let declared = lists.len();
    let http: Vec<HttpRule> = files.iter().flat_map(|(_, body)| body.http.iter().flatten().cloned()).collect();
    if !http.is_empty() {
        lists.push(List::new(
            Kind::Proxied,
            Author::Manifest,
            http.iter().filter_map(HttpRule::direct_connection_deny).collect(),
        ));
        lists.push(Host::trust_grant(home));
    }
    lists.extend(host.floor(&places, home)?);
    if user_home != tilde {
        let floor = host.floor(&PathVariables { home: &user_home, ..places }, home)?;
        lists.extend(floor.into_iter().filter(|list| list.author == Author::Host));
    }
    lists.extend(host.own_grants(home));
    // A guard covers the usual place of the user's configuration.
    let moved_config = home.user_config.iter().filter(|config| **config != tilde.join(USER_CONFIG));
    let servers = servers::merge(files, &workspace, &tilde)?;
    let protected =
        request.chosen_by.iter().chain(moved_config).cloned().chain(servers::named_files(&servers, &workspace));
    lists.push(protect_policy_files(files, &protected.collect::<Vec<_>>())?);
    let (programs, switches) = resolve_layers(files, &places)?;
    for (index, list) in lists.iter_mut().enumerate() {
        links.resolve(list, &workspace);
        // Links are followed only in the manifest's own exceptions. The enforcer can verify the floor's exceptions only
        // in the form in which they are written.
        if index < declared && list.kind.restricts() {
            links.resolve_exceptions(list);
        }
    }
    guards::check_workspace(&lists[..declared], &workspace, &[&tilde, &user_home], &mut links)?;
    let private = resolve_private_dirs(&mut lists, &workspace, &mut links);

    let bodies = || files.iter().map(|(_, body)| body);
    let union =
        |list: fn(&Body) -> &Vec<String>| Vec::from_iter(bodies().flat_map(list).cloned().collect::<BTreeSet<_>>());
    let mut sealed = SealedManifest {
        verbs: Vec::new(),
        messages_send: union(|body| &body.messages_send),
        messages_receive: union(|body| &body.messages_receive),
        env_pass: union(|body| &body.env_pass),
        env_set: expand_env_set(bodies(), &workspace, &http)?,
        model: bodies().filter_map(|body| body.model.clone()).next_back(),
        limits,
        http,
        private,
        lists: lists.into(),
        observing,
        programs,
        switches,
        servers,
        survey: Survey { user_config: home.user_config.clone(), ..Survey::default() },
        workspace,
        home: tilde,
        ..SealedManifest::default()
    };
    links.resolve_layers(&mut sealed);
    check_switch_verbs(&sealed, offered.is_some())?;
    sealed.verbs = select_verbs(bodies(), &sealed, &sealed.lists[..declared], |verb| {
        host.allows_verb(verb) && offered.is_none_or(|offered| offered.iter().any(|name| name == verb))
    });
    let work_tree = repository.as_ref().map_or(&sealed.workspace, |repository| &repository.work_tree);
    sealed.kept = kept_paths(&sealed, work_tree, home, &mut links);
    guards::add(&mut sealed, &user_home, repository, &mut links)?;
    linked::add(&mut sealed, &mut links);
    host.apply_ceiling(&mut sealed, &user_home, home)?;
    Ok((sealed, links.warnings.iter().map(|warning| text::printable(warning)).collect()))
}

pub fn real_workspace(given: &Path) -> Result<PathBuf, Error> {
    let unusable = |cause: &dyn std::fmt::Display| {
        Error::Invalid(format!("cannot use {} as the workspace: {cause}", text::from_os(given)))
    };
    let workspace = given.canonicalize().map_err(|cause| unusable(&cause))?;
    if !workspace.is_dir() {
        return Err(unusable(&"it is not a directory"));
    }
    validate::check_path("the workspace", &workspace)?;
    Ok(workspace)
}

/// Returns a list that denies writing to the manifest, to the role files and to `chosen_by`.
fn protect_policy_files(files: &[(Source, Body)], chosen_by: &[PathBuf]) -> Result<List, Error> {
    let mut rules = Vec::new();
    let others: Vec<_> = chosen_by.iter().filter_map(|path| std::path::absolute(path).ok()).collect();
    for path in files.iter().filter_map(|(source, _)| source.path.as_ref()).chain(&others) {
        let (Some(dir), Some(name)) = (path.parent(), path.file_name()) else { continue };
        let mut path = real_path(dir)?.join(name);
        // For a file that was given as /dev/stdin or /dev/fd/N, the rule must name the file's real path.
        if real_path(&path)?.starts_with("/proc") {
            let Ok(real) = path.canonicalize() else { continue };
            path = real;
        }
        rules.push(Rule::built_in(&path, "a run may not change the policy that it was started with"));
    }
    Ok(List::new(Kind::DenyWrite, Author::InUse, rules))
}

/// Returns the directories of `fs.private` that get a tmpfs. An entry that cannot get one is removed from its rule,
/// because it would otherwise grant access to the host's directory.
fn resolve_private_dirs(lists: &mut [List], workspace: &Path, links: &mut Links) -> Vec<PathBuf> {
    let mut private = BTreeSet::new();
    for rule in lists.iter_mut().filter(|list| list.kind == Kind::Private).flat_map(|list| &mut list.rules) {
        rule.patterns.retain(|pattern| match pattern.as_literal() {
            Some(dir) if dir != workspace && links.is_real(&dir) => {
                private.insert(dir);
                true
            }
            _ => false,
        });
    }
    private.into_iter().collect()
}

/// Returns the host paths that must be mounted back into private directories: granted paths, the workspace, and the
/// agent door's directory. `work_tree` is the top of the repository that contains the workspace, or else the workspace.
fn kept_paths(sealed: &SealedManifest, work_tree: &Path, home: &Home, links: &mut Links) -> Vec<PathBuf> {
    let SealedManifest { lists, private, .. } = sealed;
    let hidden = |path: &PathBuf| private.iter().any(|dir| path.starts_with(dir) && path != dir);
    let granted = lists.iter().filter(|list| list.kind.grants()).flat_map(List::patterns);
    let within =
        granted.filter(|pattern| private.iter().any(|dir| pattern.starts_with(dir))).filter_map(Pattern::split);
    let wanted = within.map(|(prefix, _)| prefix).chain([work_tree.into(), sealed.workspace.clone()]).filter(hidden);
    let mut paths: BTreeSet<PathBuf> = wanted.filter(|path| links.is_real(path)).collect();
    // The agent door's directory is mounted and not its socket, because the socket is recreated when the broker
    // restarts. Neither has to exist yet, since the services may not have started.
    paths.extend(home.agent_socket().parent().map(PathBuf::from).filter(hidden));
    let mut kept: Vec<PathBuf> = paths.into_iter().collect();
    kept.dedup_by(|later, earlier| later.starts_with(earlier));
    kept
}

/// Returns the verbs that the files list. If none has a `verbs` key, returns the verbs that the grants make useful and
/// that `is_offered` accepts.
fn select_verbs<'a>(
    bodies: impl Iterator<Item = &'a Body>,
    sealed: &SealedManifest,
    declared: &[List],
    is_offered: impl Fn(&str) -> bool,
) -> Vec<String> {
    let listed: Vec<&Vec<String>> = bodies.filter_map(|body| body.verbs.as_ref()).collect();
    if listed.is_empty() {
        return verbs::useful(sealed, declared).filter(|verb| is_offered(verb)).map(Into::into).collect();
    }
    verbs::names().filter(|verb| listed.iter().copied().flatten().any(|name| name == verb)).map(Into::into).collect()
}

/// Merges the `env.set` tables, and expands `${workspace}` and `${secret:NAME}` in their values.
fn expand_env_set<'a>(
    bodies: impl Iterator<Item = &'a Body>,
    workspace: &Path,
    http: &[HttpRule],
) -> Result<BTreeMap<String, String>, Error> {
    let workspace = text::from_os(workspace);
    let mut variables = BTreeMap::new();
    for (body, (name, value)) in bodies.flat_map(|body| std::iter::repeat(body).zip(&body.env_set)) {
        // Only the caller of a top-level run gives it a cache that lasts.
        let mut value = if body.has_cache() { value.replace(CACHE_VARIABLE, "/tmp/cache") } else { value.clone() };
        for secret in http.iter().filter_map(HttpRule::secret) {
            value = value.replace(&format!("${{secret:{secret}}}"), &placeholder(secret));
        }
        if value.contains("${secret:") {
            return Err(Error::Invalid(format!(
                "env.set gives {name} a secret that no rule of [[net.http]] uses; add one"
            )));
        }
        variables.insert(name.clone(), value.replace("${workspace}", &workspace));
    }
    Ok(variables)
}

/// Returns the sources of the engine's manifest: the role `base`, the denies and `env.pass` of `files`, and their
/// `[engine]` tables. Returns `None` if no file has an `[engine]` table.
fn engine_files(
    files: &[(Source, Body)],
    verbs: &SealedManifest,
    home: &Home,
) -> Result<Option<Vec<(Source, Body)>>, Error> {
    if files.iter().all(|(_, body)| body.engine.is_none()) {
        return Ok(None);
    }
    let mut base = Roles::default();
    base.add("base", home, &Error::Invalid)?;
    if Evaluator::new(verbs.clone())?.decide_on_host(&verbs.workspace, Rights::READ).allowed {
        base.add("instructions", home, &Error::Invalid)?;
    }
    let inherited = files.iter().map(|(source, body)| {
        let lists = body.lists.clone().into_iter().filter(|(kind, _)| !kind.grants()).collect();
        (source.clone(), Body { lists, env_pass: body.env_pass.clone(), ..Body::default() })
    });
    let own = files.iter().filter_map(|(source, body)| Some((source.clone(), *body.engine.clone()?)));
    Ok(Some(base.files.into_iter().chain(inherited).chain(own).collect()))
}

/// Returns the sources of a local server's manifest: the role `base` and those that it extends, the denies of `files`,
/// and the rights in its own tables. The roles' rules for programs are left out, since the run's hold there.
fn server_files(files: &[(Source, Body)], name: &str, home: &Home) -> Result<Vec<(Source, Body)>, Error> {
    let mut roles = Roles::default();
    roles.add("base", home, &Error::Invalid)?;
    let mut own = Vec::new();
    for (source, body) in files {
        let lists = body.lists.clone().into_iter().filter(|(kind, _)| kind.restricts()).collect();
        own.push((source.clone(), Body { lists, ..Body::default() }));
        for (_, rights) in body.servers.iter().filter(|(spec, _)| spec.name == name) {
            roles.add_extended(source, rights, home)?;
            own.push((source.clone(), rights.clone()));
        }
    }
    let only_rights = |(source, body): (Source, Body)| {
        let Body { lists, http, env_pass, env_set, detect, .. } = body;
        (source, Body { lists, http, env_pass, env_set, detect, ..Body::default() })
    };
    Ok(roles.files.into_iter().map(only_rights).chain(own).collect())
}

/// Refuses a switch that waits for a tool of a server that the run lacks, which would never be thrown.
fn check_switch_verbs(sealed: &SealedManifest, is_child: bool) -> Result<(), Error> {
    for switch in sealed.switches.iter().filter(|switch| !is_child && !switch.origin.starts_with("policies/")) {
        for pattern in switch.verbs.iter().chain(&switch.loss.verbs).map(ToString::to_string) {
            if let Some((server, _)) = split_tool_verb(&pattern)
                && let Ok(glob) = Word::try_from(server.to_owned())
                && !sealed.servers.keys().any(|name| glob.matches(name))
            {
                return Err(Error::Invalid(format!(
                    "{}: the run has no server for {pattern}; add it under [servers]",
                    switch.origin
                )));
            }
        }
    }
    Ok(())
}
