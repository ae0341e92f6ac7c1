//! Checks the invariants and size limits of a sealed manifest, which may come from an untrusted process.

use std::path::Path;

use agsh_base::text;
use agsh_common::layers::{MAX_PROGRAM_LAYERS, MAX_SWITCHES};
use agsh_common::net::MAX_NET_RULES;
use agsh_patterns::address::Block;
use agsh_patterns::pattern::{MAX_RULE_BYTES, Part, Pattern};
use agsh_sys::path::normalize;

use crate::error::Error;
use crate::model::http::{HttpRuleSpec, MAX_HTTP_RULES};
use crate::model::limits::Limit;
use crate::model::loss::DROPPED_KINDS;
use crate::model::model_servers::{Model, Server};
use crate::model::rules::{Author, Kind, List, MAX_PATTERNS, MAX_REASON_BYTES, PRIVATE_DIRS};
use crate::model::sealed::SealedManifest;
use crate::model::survey::{MAX_RESTRICTED, MAX_STAND_IN_BYTES, MAX_STAND_INS, Survey};
use crate::model::tool_servers::{MAX_SERVERS, MAX_TOOLS, check_server_name};
use crate::model::verbs;

/// The most users in each list of `[messages]`.
const MAX_USERS: usize = 256;
/// The longest user name that Linux allows.
const MAX_USER_NAME_BYTES: usize = 256;
/// The most host name rules. Each DNS lookup is matched against all of them.
const MAX_NAME_RULES: usize = 1024;
/// The most rules of `[[programs]]`. The worker matches each against every command.
const MAX_PROGRAM_RULES: usize = 64;
/// The most kept paths. Each needs a mount at every start.
const MAX_KEPT: usize = 256;
/// The total size of the quiet rules. They are matched against each denial, and are not compiled, so the table's limit
/// on states does not bound them.
const MAX_QUIET_BYTES: usize = 32 << 10;
/// The total size of all patterns and rules, which bounds the work of compiling and the size of the log's record.
const MAX_TEXT_BYTES: usize = 2 << 20;
/// The total size of the environment's names and values. It equals the kernel's limit for a single value.
const MAX_ENV_BYTES: usize = 128 << 10;

fn is_variable_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

pub(crate) fn check_passed_name(name: &str) -> Result<(), String> {
    if name == "*" || is_variable_name(name.strip_suffix('*').unwrap_or(name)) {
        return Ok(());
    }
    Err(format!("`{name}` is not a variable's name; write a name such as `LANG`, or a prefix such as `LC_*`"))
}

pub(crate) fn check_set_name(name: &str) -> Result<(), String> {
    if !is_variable_name(name) {
        return Err(format!("`{name}` is not a variable's name; use letters, digits and `_`"));
    }
    if name.starts_with("AGSH_") {
        return Err(format!("`{name}` is for agsh to set; choose a name that does not start with `AGSH_`"));
    }
    Ok(())
}

pub(crate) fn check_user_name(name: &str) -> Result<(), String> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-@$".contains(&byte));
    if plain && (1..=MAX_USER_NAME_BYTES).contains(&name.len()) {
        return Ok(());
    }
    Err(format!("`{name}` is not a user's name; write the name of a Unix account"))
}

pub fn check_path(what: &str, path: &Path) -> Result<(), Error> {
    let problem = match path.to_str() {
        None => "is not UTF-8",
        Some(text) if text.len() > MAX_RULE_BYTES => "is longer than a path can be",
        Some(text) if !path.is_absolute() || text.contains('\0') || normalize(path).as_os_str() != text => {
            "is not an absolute, normalized path"
        }
        Some(_) => return Ok(()),
    };
    Err(Error::Invalid(format!("{what} {problem}: {}", text::from_os(path))))
}

pub fn check_size(lists: &[List]) -> Result<(), Error> {
    let mut count = lists.len();
    let mut bytes = 0;
    for rule in lists.iter().flat_map(|list| list.rules.iter().chain(&list.carve_outs)) {
        count += (rule.patterns.len() + rule.blocks.len() + rule.names.len()).max(1);
        let reason = rule.reason.as_ref().map_or(0, String::len);
        bytes += rule.origin.len() + rule.text.len() + reason + rule.patterns.iter().map(length).sum::<usize>();
        require(reason <= MAX_REASON_BYTES, "a reason is too long")?;
        // The origin and the text are logged in events, whose size is limited.
        require(rule.origin.len().max(rule.text.len()) <= 2 * MAX_RULE_BYTES, "a rule or its origin is too long")?;
    }
    let quiet = lists.iter().filter(|list| !list.kind.grants() && !list.kind.restricts());
    let quiet = quiet.flat_map(|list| list.rules.iter().chain(&list.carve_outs)).flat_map(|rule| &rule.patterns);
    if quiet.map(length).sum::<usize>() > MAX_QUIET_BYTES {
        return Err(Error::TooComplex { what: "bytes of quiet rules", limit: MAX_QUIET_BYTES });
    }
    if count > MAX_PATTERNS {
        return Err(Error::TooComplex { what: "patterns", limit: MAX_PATTERNS });
    }
    if bytes > MAX_TEXT_BYTES {
        return Err(Error::TooComplex { what: "bytes of rules", limit: MAX_TEXT_BYTES });
    }
    Ok(())
}

fn length(pattern: &Pattern) -> usize {
    let of_part = |part: &Part| match part {
        Part::Literal(name) => 1 + name.len(),
        Part::Glob(glob) => 1 + glob.text.len(),
        Part::AnyDepth => "/**".len(),
    };
    match pattern {
        Pattern::Path(parts) => parts.iter().map(of_part).sum(),
        Pattern::Abstract(glob) => glob.text.len(),
    }
}

fn require(holds: bool, problem: &str) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::Invalid(format!("the sealed manifest is malformed: {problem}"))) }
}

pub fn check(sealed: &SealedManifest) -> Result<(), Error> {
    check_path("the workspace", &sealed.workspace)?;
    check_path("the home directory", &sealed.home)?;
    sealed.lists.check_once(check_lists)?;
    if let Some(engine) = &sealed.engine {
        require(engine.engine.is_none() && engine.servers.is_empty(), "its engine has an engine or servers")?;
        check(engine)?;
    }
    check_layers(sealed)?;
    check_servers(sealed)?;
    check_mounts(sealed)?;
    check_survey(&sealed.survey)?;
    check_environment(sealed)?;
    let known = sealed.verbs.iter().all(|verb| verbs::autonomy_for(verb).is_some());
    require(known && sealed.verbs.len() <= verbs::names().count(), "it lists an unknown verb")?;
    for users in [&sealed.messages_send, &sealed.messages_receive] {
        users.iter().try_for_each(|name| check_user_name(name)).map_err(Error::Invalid)?;
        if users.len() > MAX_USERS {
            return Err(Error::Invalid(format!("a list of [messages] passes the limit of {MAX_USERS} users")));
        }
    }
    for limit in Limit::ALL {
        let in_range = sealed.limits.get(limit).is_none_or(|value| limit.allows(value));
        require(in_range, &format!("{} is out of range", limit.key()))?;
    }
    let names =
        sealed.lists.iter().flat_map(|list| list.rules.iter().chain(&list.carve_outs)).flat_map(|rule| &rule.names);
    if names.count() > MAX_NAME_RULES || sealed.http.len() > MAX_HTTP_RULES {
        return Err(Error::Invalid(format!(
            "the manifest passes the limit of {MAX_NAME_RULES} host names or of {MAX_HTTP_RULES} HTTP rules; \
             use wildcards"
        )));
    }
    sealed.model.iter().flat_map(Model::servers).try_for_each(Server::check).map_err(Error::Invalid)?;
    for HttpRuleSpec { origin, reason, .. } in sealed.requests().map(|rule| &rule.written) {
        let reason = reason.as_ref().map_or(0, String::len);
        require(
            origin.len() <= 2 * MAX_RULE_BYTES && reason <= MAX_REASON_BYTES,
            "an HTTP rule's origin or reason is too long",
        )?;
    }
    let net_rules = sealed.net_rules().count();
    if net_rules > MAX_NET_RULES {
        return Err(Error::Invalid(format!(
            "the manifest has {net_rules} address rules, past the limit of {MAX_NET_RULES}; \
             use networks and port ranges"
        )));
    }
    Ok(())
}

fn check_lists(lists: &[List]) -> Result<(), Error> {
    check_size(lists)?;
    for list in lists {
        require(list.blocks().all(Block::is_valid), "an address rule is invalid")?;
        require(!list.author.is_layer(), "a rule of [[programs]] or [[after]] is out of its place")?;
        // The hash leaves out some authors' lists, so those lists must not be able to grant anything.
        require(
            list.author != Author::InUse || matches!(list.kind, Kind::DenyWrite | Kind::NetDeny),
            "a grant poses as a file in use",
        )?;
        require(list.author != Author::Host || list.kind.restricts(), "a grant poses as the floor")?;
        require(list.author != Author::Link || list.kind.grants(), "a deny poses as a linked grant")?;
        require(!list.author.is_guard() || list.kind.restricts(), "a grant poses as a guard")?;
    }
    Ok(())
}

fn check_layers(sealed: &SealedManifest) -> Result<(), Error> {
    let narrowing = sealed.programs.iter().filter(|rule| !rule.loss.is_empty()).count();
    if narrowing > MAX_PROGRAM_LAYERS
        || sealed.programs.len() > MAX_PROGRAM_RULES
        || sealed.switches.len() > MAX_SWITCHES
    {
        return Err(Error::Invalid(format!(
            "with those of its roles and parents, a run may have {MAX_SWITCHES} tables of [[after]], and \
             {MAX_PROGRAM_RULES} of [[programs]] of which {MAX_PROGRAM_LAYERS} take rights away; merge some"
        )));
    }
    let mut all = Vec::new();
    for layer in sealed.layers() {
        let is_a_deny = |list: &List| list.author == layer.author && DROPPED_KINDS.contains(&list.kind);
        require(layer.loss.lists.iter().all(is_a_deny), "a grant poses as a right that is dropped")?;
        all.extend(layer.loss.lists.iter().cloned());
        all.push(List::new(Kind::Deny, layer.author, layer.loss.exceptions.clone()));
    }
    for switch in &sealed.switches {
        require(switch.read.kind == Kind::Read && switch.http.len() <= MAX_HTTP_RULES, "a switch is invalid")?;
        all.extend([switch.read.clone(), switch.connect.clone()]);
    }
    require(all.iter().flat_map(List::blocks).all(Block::is_valid), "an address rule is invalid")?;
    check_size(&all)
}

fn check_servers(sealed: &SealedManifest) -> Result<(), Error> {
    if sealed.servers.len() > MAX_SERVERS {
        return Err(Error::Invalid(format!("a run may have {MAX_SERVERS} servers; name fewer")));
    }
    for (name, server) in &sealed.servers {
        check_server_name(name).map_err(Error::Invalid)?;
        let has_secret = server.rule().is_some_and(|rule| rule.secret().is_some())
            || sealed.server_rights.get(name).is_some_and(SealedManifest::acts_with_a_secret);
        require(server.uses_secret || !has_secret, "a server hides its secret")?;
        let longest = server.tools.as_ref().map_or(0, Vec::len).max(server.read_only.len()).max(server.arguments.len());
        if longest > MAX_TOOLS {
            return Err(Error::Invalid(format!("a list of [servers.{name}] passes the limit of {MAX_TOOLS} entries")));
        }
    }
    for (name, rights) in &sealed.server_rights {
        let is_plain = rights.servers.is_empty() && rights.server_rights.is_empty() && rights.engine.is_none();
        require(is_plain && sealed.servers.contains_key(name), "a server's sandbox is invalid")?;
        check(rights)?;
    }
    Ok(())
}

fn check_mounts(sealed: &SealedManifest) -> Result<(), Error> {
    require(sealed.private.is_sorted_by(|a, b| a < b), "the private directories are not in order")?;
    for dir in &sealed.private {
        let allowed = PRIVATE_DIRS.iter().any(|allowed| dir.as_os_str() == *allowed);
        require(allowed && *dir != sealed.workspace, "it names a directory that cannot be private")?;
    }
    let is_private = |pattern: &Pattern| pattern.as_literal().is_some_and(|dir| sealed.private.contains(&dir));
    for list in sealed.lists.iter().filter(|list| list.kind == Kind::Private) {
        require(list.patterns().all(is_private), "fs.private grants a directory that is not private")?;
    }
    if sealed.kept.len() > MAX_KEPT {
        return Err(Error::Invalid(format!(
            "the manifest grants more than {MAX_KEPT} paths in private directories; grant a directory that holds them"
        )));
    }
    for path in &sealed.kept {
        check_path("a kept path", path)?;
        let beneath = sealed.private.iter().any(|dir| path.starts_with(dir) && path != dir);
        require(beneath, "a kept path is not beneath a private directory")?;
    }
    require(sealed.kept.is_sorted_by(|a, b| a < b && !b.starts_with(a)), "kept paths overlap or are not in order")
}

fn check_environment(sealed: &SealedManifest) -> Result<(), Error> {
    let texts = sealed.env_pass.iter().chain(sealed.env_set.keys()).chain(sealed.env_set.values());
    if texts.map(|text| text.len() + 1).sum::<usize>() > MAX_ENV_BYTES {
        return Err(Error::Invalid(format!("[env] passes the limit of {} KiB", MAX_ENV_BYTES >> 10)));
    }
    sealed.env_pass.iter().try_for_each(|name| check_passed_name(name)).map_err(Error::Invalid)?;
    sealed.env_set.keys().try_for_each(|name| check_set_name(name)).map_err(Error::Invalid)?;
    require(!sealed.env_set.values().any(|value| value.contains('\0')), "a variable's value holds a NUL")
}

fn check_survey(survey: &Survey) -> Result<(), Error> {
    let bytes: usize = survey.stand_ins.iter().map(|stand_in| stand_in.content.len()).sum();
    if survey.stand_ins.len() > 2 * MAX_STAND_INS
        || bytes > 2 * MAX_STAND_IN_BYTES
        || survey.restricted.len() > 4 * MAX_RESTRICTED
    {
        return Err(Error::Invalid("the run has too many guarded files; start it in a smaller workspace".into()));
    }
    survey.stand_ins.iter().try_for_each(|stand_in| check_path("a secret file", &stand_in.path))
}
