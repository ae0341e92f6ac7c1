//! Rebuilds a sealed manifest from its canonical form, which is what the log keeps of it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use agsh_base::text;
use agsh_common::net::flag::{CONNECT, LISTEN};
use agsh_manifest::servers;
use agsh_policy::error::Error;
use agsh_policy::{
    Author, Block, CANONICAL_FORMAT, HttpRule, HttpRuleSpec, Kind, Limits, List, PathRule, PathVariables, Pattern,
    Purpose, Rule, SealedManifest, Source, address, glob, groups, resolve_layers,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// The origin of every rebuilt rule, since the canonical form does not record files and line numbers.
const ORIGIN: &str = "as sealed";

#[derive(Clone, Serialize, Deserialize)]
struct Form {
    format: u32,
    workspace: PathBuf,
    home: PathBuf,
    verbs: Vec<String>,
    env: Env,
    messages: Messages,
    limits: Limits,
    private: Vec<PathBuf>,
    kept: Vec<PathBuf>,
    http: Vec<String>,
    rules: Vec<Group>,
    guards: Option<String>,
    /// These three are written as in a manifest, except that a local server has the form of its `sandbox` for its
    /// rights.
    #[serde(default)]
    programs: Vec<Value>,
    #[serde(default)]
    after: Vec<Value>,
    #[serde(default)]
    servers: Map<String, Value>,
    /// Those of `http` that have each purpose.
    #[serde(default)]
    registries: Vec<String>,
    #[serde(default)]
    agent: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Env {
    pass: Vec<String>,
    set: BTreeMap<String, String>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Messages {
    send: Vec<String>,
    receive: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Group {
    list: String,
    floor: bool,
    #[serde(default)]
    linked: bool,
    rules: Vec<String>,
    except: Vec<String>,
}

/// Parses a canonical form. If `workspace` is given, the result is as if the manifest had been sealed in that
/// directory. The result never has a model or an engine.
pub fn parse(canonical: &str, workspace: Option<&Path>) -> Result<SealedManifest, Error> {
    let unreadable = |why: String| Error::Invalid(format!("cannot read the run's sealed manifest: {why}"));
    let mut form: Form = serde_json::from_str(canonical).map_err(|error| unreadable(error.to_string()))?;
    if form.format != CANONICAL_FORMAT {
        return Err(unreadable(format!("it has format {}, and this agsh reads {CANONICAL_FORMAT}", form.format)));
    }
    let old = from_form(form.clone()).map_err(unreadable)?;
    let Some(workspace) = workspace.filter(|&workspace| workspace != old.workspace) else { return Ok(old) };
    form.move_to(workspace).map_err(unreadable)?;
    let mut moved = from_form(form).map_err(unreadable)?;
    // If a grant still covers the old workspace, the old workspace's denies must stay in force too.
    let reaches = |rule: PathRule| {
        rule.kind.grants()
            && !rule.is_carve_out
            && (rule.covers(&old.workspace) || rule.reaches_beneath(&old.workspace))
    };
    if moved.private_dir_of(&old.workspace).is_none() && moved.path_rules().any(reaches) {
        let denies = old.lists.iter().filter(|list| list.kind.restricts() && !moved.lists.contains(list));
        let denies: Vec<_> = denies.cloned().collect();
        moved.lists.extend(denies);
    }
    Ok(moved)
}

fn from_form(mut form: Form) -> Result<SealedManifest, String> {
    let mut lists = form.rules.iter().map(list).collect::<Result<Vec<_>, _>>()?;
    // The log records only the version of the guards, so the guards of this agsh are used.
    if form.guards.is_some() {
        lists.extend(groups::lists(&form.workspace, &form.home).map_err(|error| error.to_string())?);
    }
    let mut server_rights = BTreeMap::new();
    for (name, server) in &mut form.servers {
        if let Some(sandbox) = server.as_object_mut().and_then(|server| server.remove("sandbox")) {
            server_rights.insert(name.clone(), from_form(Form::of(sandbox)?)?);
        }
    }
    let purpose = |rule: &String| {
        [(&form.registries, Purpose::Registry), (&form.agent, Purpose::Agent)]
            .into_iter()
            .find_map(|(rules, purpose)| rules.contains(rule).then_some(purpose))
    };
    let mut sealed = SealedManifest {
        lists: lists.into(),
        http: form.http.iter().map(|rule| http_rule(rule, purpose(rule))).collect::<Result<_, _>>()?,
        server_rights,
        verbs: form.verbs.clone(),
        env_pass: form.env.pass.clone(),
        env_set: form.env.set.clone(),
        messages_send: form.messages.send.clone(),
        messages_receive: form.messages.receive.clone(),
        limits: form.limits.clone(),
        private: form.private.clone(),
        kept: form.kept.clone(),
        ..tables(&form).map_err(|error| error.to_string())?
    };
    for (name, server) in &mut sealed.servers {
        server.uses_secret |= sealed.server_rights.get(name).is_some_and(SealedManifest::acts_with_a_secret);
    }
    Ok(sealed)
}

/// Returns a manifest with only the places of `form`, its rules for programs, its switches and its servers.
fn tables(form: &Form) -> Result<SealedManifest, Error> {
    let text = toml::to_string(
        &json!({ "version": 1, "programs": form.programs, "after": form.after, "servers": form.servers }),
    );
    let source = Source::new(ORIGIN.into(), &text.map_err(|error| Error::Invalid(error.to_string()))?);
    let files = [(source.clone(), source.manifest()?)];
    let (workspace, home) = (form.workspace.clone(), form.home.clone());
    let (programs, switches) =
        resolve_layers(&files, &PathVariables { workspace: &workspace, home: &home, git_dir: None })?;
    let servers = servers::merge(&files, &workspace, &home)?;
    Ok(SealedManifest { workspace, home, programs, switches, servers, ..SealedManifest::default() })
}

/// Applies `change` to each string in `value`.
pub(crate) fn change_strings(value: &mut Value, change: &impl Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = change(text),
        Value::Array(items) => items.iter_mut().for_each(|item| change_strings(item, change)),
        Value::Object(fields) => fields.values_mut().for_each(|item| change_strings(item, change)),
        _ => {}
    }
}

impl Form {
    fn of(value: Value) -> Result<Self, String> {
        serde_json::from_value(value).map_err(|error| error.to_string())
    }

    fn move_to(&mut self, workspace: &Path) -> Result<(), String> {
        let [from, to] = [&*self.workspace, workspace].map(text::from_os);
        let escaped = [&from, &to].map(|path| glob::escape(path.as_bytes()));
        // The floor names fixed paths on the host, which do not move with the workspace.
        for group in self.rules.iter_mut().filter(|group| !group.floor) {
            for rule in group.rules.iter_mut().chain(&mut group.except) {
                *rule = text::replace_path(rule, &escaped[0], &escaped[1]);
            }
        }
        for table in self.programs.iter_mut().chain(&mut self.after) {
            change_strings(table, &|text| text::replace_path(text, &escaped[0], &escaped[1]));
        }
        for server in self.servers.values_mut() {
            let sandbox = server.as_object_mut().and_then(|server| server.remove("sandbox"));
            change_strings(server, &|text| {
                text::replace_path(&text::replace_path(text, &escaped[0], &escaped[1]), &from, &to)
            });
            if let Some(sandbox) = sandbox {
                let mut rights = Self::of(sandbox)?;
                rights.move_to(workspace)?;
                server["sandbox"] = json!(rights);
            }
        }
        for value in self.env.set.values_mut() {
            *value = text::replace_path(value, &from, &to);
        }
        self.kept.retain(|path| !path.starts_with(&self.workspace));
        let is_hidden = self.private.iter().any(|dir| workspace.starts_with(dir) && workspace != dir);
        if is_hidden {
            self.kept.push(workspace.into());
        }
        self.kept.sort();
        self.kept.dedup_by(|later, earlier| later.starts_with(earlier));
        self.workspace = workspace.into();
        Ok(())
    }
}

fn list(group: &Group) -> Result<List, String> {
    let kind = Kind::KEYS.iter().find(|(_, key)| *key == group.list);
    let &(kind, _) = kind.ok_or_else(|| format!("this agsh does not know the key {}", group.list))?;
    let rules = |entries: &[String]| entries.iter().map(|entry| rule(entry)).collect::<Result<_, _>>();
    let author = match group {
        Group { floor: true, .. } => Author::Host,
        Group { linked: true, .. } => Author::Link,
        _ => Author::Manifest,
    };
    Ok(List { kind, author, rules: rules(&group.rules)?, carve_outs: rules(&group.except)? })
}

fn rule(entry: &str) -> Result<Rule, String> {
    let mut rule = Rule { origin: ORIGIN.into(), text: entry.into(), ..Rule::default() };
    if entry.starts_with(['/', '@']) {
        rule.patterns.push(Pattern::try_from(entry.to_owned())?);
    } else if let Some(block) = Block::from_canonical(entry) {
        rule.text = block.to_string();
        rule.blocks.push(block);
    } else {
        // A host name without a protocol prefix applies to both protocols, as it does in a deny rule.
        let names = address::parse_names(entry.trim_start_matches('!'), CONNECT | LISTEN)?;
        rule.names.push(names.ok_or_else(|| format!("`{entry}` is not a rule"))?);
    }
    Ok(rule)
}

/// Parses the output of [`HttpRule::describe`].
fn http_rule(entry: &str, purpose: Option<Purpose>) -> Result<HttpRule, String> {
    let items = |list: &str| list.split(',').filter(|item| !item.is_empty()).map(String::from).collect();
    let (methods, mut rest) = entry.split_once(' ').unwrap_or_default();
    let mut take = |lead: &str| {
        let (before, word) = rest.rsplit_once(lead).filter(|(_, word)| !word.contains(' '))?;
        rest = before;
        Some(word)
    };
    // The optional parts are taken off the end, so their order matters.
    let addresses = items(take(" at ").unwrap_or_default());
    let secret = take(" with secret ").map(String::from);
    HttpRuleSpec {
        origin: ORIGIN.into(),
        url: rest.into(),
        methods: items(methods),
        is_model: false,
        purpose,
        secret,
        addresses,
        reason: None,
    }
    .try_into()
}

#[cfg(test)]
mod tests {
    use agsh_base::home::Home;
    use agsh_manifest::Request;
    use agsh_manifest::seal::seal;

    use super::*;

    const MANIFEST: &str = r#"
        version = 1
        extends = ["coder", "python"]
        fs = { list = ["."], deny = ["**/.env*", "!**/.env.example"] }
        env.set.OUT = "${workspace}/out"
        limits = { memory = "1GiB", cpus = 0.5 }
        messages.send = ["bob"]
        [net]
        connect = ["10.0.0.0/8:1-9", "!10.0.0.1:5", "udp://*.example.org:53", "**.example.com:443", "!a.example.com:443"]
        listen = ["[::]:0"]
        unix = ["@bus*"]
        deny = ["bad.example.com:*", "tcp://10.1.0.0/16:*"]
        http = [{ url = "https://h.test/a/**?k=v", methods = ["GET", "PUT"], secret = "s", addresses = ["10.0.0.0/8"] }]
        [[programs]]
        match = ["npm install **"]
        not_in = ["tools"]
        drop = ["net", "write", "!./node_modules", "!localhost:80", "!*.example.org:443", { fs.deny = ["a", "!a/b"] }]
        [[after]]
        read = ["customers", "!customers/README"]
        connect = ["db.example.org:5432", "10.0.0.0/8:1"]
        http = ["https://h.test/mail/**"]
        drop = ["secrets", { verbs = ["far__*"], net.deny = ["10.1.0.0/16:*"] }]
        [servers.far]
        url = "https://h.test/mcp"
        secret = "s"
        arguments = { repo = "a/b", "get.count" = { max = 9 } }
        [servers.near]
        command = ["python3", "${workspace}/server.py"]
        tools = ["get"]
        fs.read = ["docs"]
        timeout = "5s"
    "#;

    #[test]
    fn what_is_rebuilt_has_the_same_canonical_form_also_in_another_workspace() {
        let top = tempfile::TempDir::new().unwrap();
        let home = Home::at(&top.path().join("home"));
        let source = Source::received("m", MANIFEST).unwrap();
        let nowhere = Path::new("/nonexistent");
        let manifest = Some(&source);
        let [here, there] = ["one [1]", "two"].map(|name| {
            let workspace = &top.path().join(name);
            std::fs::create_dir(workspace).unwrap();
            seal(
                &Request { manifest, roles: &[], workspace, tilde: nowhere, user_home: nowhere, chosen_by: &[] },
                &home,
            )
            .unwrap()
            .0
        });
        assert_eq!(parse(&here.canonical(), None).unwrap().canonical(), here.canonical());
        let moved = parse(&here.canonical(), Some(&there.workspace)).unwrap();
        assert_eq!(moved.canonical(), there.canonical());
    }

    #[test]
    fn a_deny_stays_on_the_old_workspace_if_a_grant_still_reaches_it() {
        let text = "version = 1\nfs = { read = ['/usr'], deny = ['secrets'] }";
        let source = Source::received("m", text).unwrap();
        let nowhere = Path::new("/nonexistent");
        let manifest = Some(&source);
        let workspace = Path::new("/usr/share");
        let request = Request { manifest, roles: &[], workspace, tilde: nowhere, user_home: nowhere, chosen_by: &[] };
        let canonical = seal(&request, &Home::at(nowhere)).unwrap().0.canonical();
        let moved = parse(&canonical, Some("/srv/copy".as_ref())).unwrap().summary();
        assert!(
            ["/usr/share/secrets", "/srv/copy/secrets"].iter().all(|it| moved["fs.deny"].contains(&it.to_string()))
        );
    }
}
