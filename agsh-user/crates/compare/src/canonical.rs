//! Rebuilds a sealed manifest from its canonical form, which is what the log keeps of it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use agsh_base::text;
use agsh_common::net::flag::{CONNECT, LISTEN};
use agsh_policy::error::Error;
use agsh_policy::{
    Author, Block, CANONICAL_FORMAT, HttpRule, HttpRuleSpec, Kind, Limits, List, PathRule, Pattern, Rule,
    SealedManifest, Survey, address, glob, groups,
};
use serde::Deserialize;

/// The origin of every rebuilt rule, since the canonical form does not record files and line numbers.
const ORIGIN: &str = "as sealed";

#[derive(Clone, Deserialize)]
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
}

#[derive(Clone, Deserialize)]
struct Env {
    pass: Vec<String>,
    set: BTreeMap<String, String>,
}

#[derive(Clone, Deserialize)]
struct Messages {
    send: Vec<String>,
    receive: Vec<String>,
}

#[derive(Clone, Deserialize)]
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
    form.move_to(workspace);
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

fn from_form(form: Form) -> Result<SealedManifest, String> {
    let mut lists = form.rules.iter().map(list).collect::<Result<Vec<_>, _>>()?;
    // The log records only the version of the guards, so the guards of this agsh are used.
    if form.guards.is_some() {
        lists.extend(groups::lists(&form.workspace, &form.home).map_err(|error| error.to_string())?);
    }
    Ok(SealedManifest {
        lists: lists.into(),
        http: form.http.iter().map(|rule| http_rule(rule)).collect::<Result<_, _>>()?,
        workspace: form.workspace,
        home: form.home,
        verbs: form.verbs,
        env_pass: form.env.pass,
        env_set: form.env.set,
        messages_send: form.messages.send,
        messages_receive: form.messages.receive,
        limits: form.limits,
        private: form.private,
        kept: form.kept,
        model: None,
        engine: None,
        ceiling: None,
        recording: None,
        observing: None,
        repositories: Vec::new(),
        survey: Survey::default(),
    })
}

impl Form {
    fn move_to(&mut self, workspace: &Path) {
        let [from, to] = [&*self.workspace, workspace].map(text::from_os);
        let escaped = [&from, &to].map(|path| glob::escape(path.as_bytes()));
        // The floor names fixed paths on the host, which do not move with the workspace.
        for group in self.rules.iter_mut().filter(|group| !group.floor) {
            for rule in group.rules.iter_mut().chain(&mut group.except) {
                *rule = text::replace_path(rule, &escaped[0], &escaped[1]);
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
fn http_rule(entry: &str) -> Result<HttpRule, String> {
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
    use agsh_policy::Source;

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
