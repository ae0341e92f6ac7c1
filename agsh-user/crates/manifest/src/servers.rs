//! Merges the tables of `[servers]` in a run's files, and fits a child's servers to its parent's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_credentials::names::is_credential_name;
use agsh_policy::error::{Error, suggest};
use agsh_policy::subset::find_counterexample;
use agsh_policy::{
    Author, Body, Bound, Evaluator, List, Place, PlaceSpec, SealedManifest, Source, ToolServer, glob, split_tool_verb,
};
use serde_json::Value;

/// Returns the servers of `files`. A later table of the same name adds to an earlier one, and replaces its command and
/// its tools. A server that none of the files defines has [`Place::Parent`].
pub fn merge(files: &[(Source, Body)], workspace: &Path, home: &Path) -> Result<BTreeMap<String, ToolServer>, Error> {
    let of_parent = |origin: &str| ToolServer {
        origin: origin.into(),
        place: Place::Parent,
        tools: None,
        read_only: Vec::new(),
        arguments: Vec::new(),
        timeout_secs: None,
        uses_secret: false,
    };
    let expand = |word: &String| match word.strip_prefix("~/") {
        Some(rest) => text::from_os(home.join(rest)),
        None => word.replace("${workspace}", &text::from_os(workspace)),
    };
    let mut servers = BTreeMap::new();
    for (source, body) in files {
        for (spec, _) in &body.servers {
            let server: &mut ToolServer = servers.entry(spec.name.clone()).or_insert_with(|| of_parent(&spec.origin));
            match &spec.place {
                Some(PlaceSpec::Command(words)) => server.place = Place::Local(words.iter().map(expand).collect()),
                Some(PlaceSpec::Url(rule)) => server.place = Place::Remote(rule.clone()),
                None => {}
            }
            server.uses_secret = server.rule().is_some_and(|rule| rule.secret().is_some());
            server.tools = spec.tools.clone().or(server.tools.take());
            server.read_only.extend(spec.read_only.iter().cloned());
            server.timeout_secs = spec.timeout_secs.or(server.timeout_secs);
            for (key, bound) in &spec.arguments {
                let bound =
                    with_workspace(bound, workspace).map_err(|problem| source.error(spec.span.clone(), &problem))?;
                server.arguments.push((key.clone(), bound));
            }
        }
    }

    // Where `verbs` names some of a server's tools, the run gets only those.
    let mut named: BTreeMap<&str, (&Source, Vec<String>)> = BTreeMap::new();
    for (source, body) in files {
        for (name, tool) in body.verbs.iter().flatten().filter_map(|verb| split_tool_verb(verb)) {
            named.entry(name).or_insert((source, Vec::new())).1.push(tool.into());
        }
    }
    for (name, (source, mut tools)) in named {
        let server = servers.entry(name.into()).or_insert_with(|| of_parent(source.name()));
        if tools.iter().all(|tool| tool != "*") {
            tools.retain(|tool| server.has_tool(tool));
            tools.sort();
            tools.dedup();
            server.tools = Some(tools);
        }
    }
    Ok(servers)
}

fn with_workspace(bound: &Bound, workspace: &Path) -> Result<Bound, String> {
    let path = text::from_os(workspace);
    let path = if matches!(bound, Bound::Match(_)) { glob::escape(path.as_bytes()) } else { path };
    let quoted = Value::from(path).to_string();
    let written = bound.written().to_string().replace("${workspace}", &quoted[1..quoted.len() - 1]);
    Bound::parse(serde_json::from_str(&written).map_err(|error| error.to_string())?)
}

/// Returns the files that the servers' commands name, such as their scripts. A run that could change one would get the
/// server's rights.
pub(crate) fn named_files(servers: &BTreeMap<String, ToolServer>, workspace: &Path) -> Vec<PathBuf> {
    servers.values().flat_map(|server| code_in(server.command(), workspace)).collect()
}

fn code_in(command: &[String], workspace: &Path) -> impl Iterator<Item = PathBuf> {
    let is_code = |(index, word): &(usize, &String)| {
        let extension = Path::new(word).extension().and_then(|extension| extension.to_str());
        *index == 0
            || matches!(extension, Some("py" | "js" | "mjs" | "cjs" | "ts" | "sh" | "rb" | "pl" | "php" | "jar"))
    };
    command.iter().enumerate().filter(is_code).map(|(_, word)| workspace.join(word)).filter(|path| path.is_file())
}

/// Refuses a server of a top-level run that no file defines.
pub(crate) fn check_defined(servers: &BTreeMap<String, ToolServer>) -> Result<(), Error> {
    match servers.iter().find(|(_, server)| server.place == Place::Parent) {
        Some((name, server)) => Err(Error::Invalid(format!(
            "{}: the server `{name}` has no command and no url; add one under [servers.{name}]",
            server.origin
        ))),
        None => Ok(()),
    }
}

/// Makes each of the child's servers a view of its parent's, with the parent's bounds. A child starts no server itself.
pub(crate) fn fit(child: &mut SealedManifest, parent: &SealedManifest) -> Result<(), Error> {
    let own_rights = std::mem::take(&mut child.server_rights);
    for (name, own) in &mut child.servers {
        let refuse = |example| Error::AboveParent { rule: format!("{}: servers.{name}", own.origin), example };
        let Some(held) = parent.servers.get(name) else {
            let known = parent.servers.keys().map(String::as_str);
            let hint = if parent.servers.is_empty() { String::new() } else { format!(" ({})", suggest(name, known)) };
            return Err(refuse(format!("the server {name}{hint}")));
        };
        let place = |server: &ToolServer| {
            ToolServer {
                tools: None,
                read_only: Vec::new(),
                arguments: Vec::new(),
                timeout_secs: None,
                ..server.clone()
            }
            .written()
        };
        let rights = own_rights.get(name).zip(parent.server_rights.get(name));
        let has_other_rights =
            rights.is_some_and(|(own, held)| own.canonical_form()["rules"] != held.canonical_form()["rules"]);
        if own.place != Place::Parent && (place(own) != place(held) || has_other_rights) {
            return Err(refuse(format!(
                "another server under the name {name} (a child names only `tools` and `arguments`)"
            )));
        }
        own.place = held.place.clone();
        own.uses_secret = held.uses_secret;
        own.timeout_secs = held.timeout_secs;
        own.tools = own.tools.take().or_else(|| held.tools.clone());
        own.read_only.retain(|tool| !held.read_only.contains(tool));
        own.read_only.extend(held.read_only.iter().cloned());
        own.arguments.retain(|bound| !held.arguments.contains(bound));
        own.arguments.splice(..0, held.arguments.iter().cloned());
    }
    Ok(())
}

/// Refuses a server that loads code which the run can change, if the run would gain a right that way.
pub(crate) fn check_code(sealed: &SealedManifest) -> Result<(), Error> {
    if sealed.server_rights.is_empty() {
        return Ok(());
    }
    let run = Evaluator::in_force(sealed.clone())?;
    for (name, server) in &sealed.servers {
        let Some(mut rights) = sealed.for_server(name) else { continue };
        let own = Evaluator::in_force(rights.clone())?;
        // A script loads what lies beside it. The broker keeps Python from doing that in the workspace.
        let scripts =
            code_in(server.command(), &sealed.workspace).filter(|path| path.extension().is_some_and(|it| it != "py"));
        let beside = scripts.filter_map(|script| script.parent().map(Path::to_owned));
        let is_shared = |path: &PathBuf| {
            let path = if path.is_file() { path.clone() } else { path.join("code") };
            rights.private_dir_of(&path).is_none()
                && run.rights(&path).contains(Rights::WRITE)
                && own.rights(&path).contains(Rights::READ)
        };
        let Some(path) = rights.exec_prefixes().chain(beside).find(is_shared) else { continue };

        // What the roles give every server is no gain worth a refusal.
        let is_usual = |origin: &str| origin.starts_with("policies/") || origin.starts_with("your ");
        let is_declared = |list: &&List| {
            !list.kind.grants()
                || (list.author == Author::Manifest && !list.rules.iter().all(|rule| is_usual(&rule.origin)))
        };
        rights.lists = rights.lists.iter().filter(is_declared).cloned().collect::<Vec<_>>().into();
        rights.http.retain(|rule| !is_usual(&rule.written.origin));
        let gain = find_counterexample(&rights, sealed)?.map(|gain| gain.example);
        if let Some(gain) = gain.or_else(|| {
            rights.env_pass.iter().find(|name| is_credential_name(name) && !sealed.env_pass.contains(name)).cloned()
        }) {
            return Err(Error::Invalid(text::printable(&format!(
                "{}: the run can change the code of the server {name} in {}, and would so get {gain}; install the \
                 server outside the workspace, or put it in a directory that is in fs.deny_write",
                server.origin,
                text::from_os(path)
            ))));
        }
    }
    Ok(())
}
