//! Turns a role's `[agent]` table into the rules, the variables, the logins and the files of one run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use agsh_base::binary::Binary;
use agsh_base::{atomic_file, text};
use agsh_policy::http::placeholder;
use agsh_policy::{HttpRule, HttpRuleSpec, Purpose, Source, Target};
use agsh_project::{PRIVATE_NETWORKS, Project, Rules, StateDirectory, programs};
use anyhow::{Context as _, anyhow, ensure};
use serde_json::{Map, Value};

use crate::document::{self, Format, keys};
use crate::login::{Login, Place};
use crate::lookup::{Lookup, RealFile};
use crate::settings;
use crate::table::{AgentTable, FileTable, LoginTable, Role};

/// The format version of the record of the settings that were last copied.
const COPIED_FORMAT: u32 = 1;

pub struct Agent {
    /// The name of the role that describes it.
    pub role: String,
    /// The name of the agent's program.
    pub program: String,
    /// Where the program is first in the user's `PATH`.
    pub found_at: Option<PathBuf>,
    pub logins: Vec<Login>,
    table: AgentTable,
    lookup: Lookup,
    /// The directory that the run gets in place of the agent's real one.
    state: PathBuf,
    /// The links in that directory, each with the real path of its target. A relative target is in the directory too.
    links: BTreeMap<String, PathBuf>,
    installation: BTreeSet<PathBuf>,
    http: Vec<HttpRule>,
    env: BTreeMap<String, String>,
}

impl Agent {
    /// Reads the agent's real settings, and with `wants_logins` its logins. It changes no file.
    pub fn find(role: &Source, project: &Project, wants_logins: bool) -> anyhow::Result<Self> {
        let Role { agent: table } = role.parse()?;
        let (found_at, installation) = programs::find(project, &table.program).unzip();
        let state = project.state()?.join(table.program.replace(['/', '.'], "-"));
        ensure!(!state.is_symlink(), "{} is a link; remove it", state.display());
        let lookup = read_settings(&table, project, &state)?;
        let env =
            table.env.iter().filter_map(|(name, template)| Some((name.clone(), lookup.expand(template)?))).collect();
        let links = table.links.iter().filter_map(|(name, template)| {
            let target = PathBuf::from(lookup.expand(template)?);
            Some((name.clone(), if target.is_relative() { target } else { project.resolve_own(&target)? }))
        });
        let mut agent = Self {
            links: links.collect(),
            role: text::from_os(Path::new(role.name()).file_stem().unwrap_or_default()),
            program: table.program.clone(),
            installation: installation.unwrap_or_default(),
            found_at,
            logins: Vec::new(),
            table,
            lookup,
            state,
            http: Vec::new(),
            env,
        };
        for login in std::mem::take(&mut agent.table.logins).iter().filter(|_| wants_logins) {
            agent
                .add_login(login)
                .map_err(|problem| anyhow!("in the login `{}` of {}, {problem}", login.name, agent.program))?;
        }
        Ok(agent)
    }

    fn add_login(&mut self, table: &LoginTable) -> Result<(), String> {
        let lookup = &self.lookup;
        let Some(base) = lookup.first(&table.url) else { return Ok(()) };
        let is_users_url = table.url.last().is_none_or(|own| *own != base);
        let mut references = table.at.iter().filter_map(|template| lookup.expand(template));
        let found = references.find_map(|reference| Some((lookup.get(&reference)?.to_owned(), reference)));
        // A server of the user's own may need no key.
        if found.is_none() && !is_users_url {
            return Ok(());
        }
        let rule = |methods: &str, url: String, secret: Option<&String>| {
            HttpRule::try_from(HttpRuleSpec {
                origin: format!("the agent {}", self.program),
                purpose: Some(Purpose::Agent),
                url,
                methods: methods.split(',').map(Into::into).collect(),
                secret: secret.cloned(),
                addresses: PRIVATE_NETWORKS.iter().filter(|_| is_users_url).map(ToString::to_string).collect(),
                ..HttpRuleSpec::default()
            })
        };
        let base = Target::parse(&base).map_err(|problem| format!("the base URL is unusable: {problem}"))?.as_rule();
        let mut origins = BTreeSet::new();
        for request in &table.requests {
            let (methods, path) = request.split_once(' ').ok_or("a request is written as \"POST /path\"")?;
            let url = if path.starts_with('/') { format!("{}{path}", base.trim_end_matches('/')) } else { path.into() };
            origins.insert(Target::parse(&url)?.origin);
            let rule = rule(methods, url, found.as_ref().map(|_| &table.name))?;
            if !self.http.contains(&rule) {
                self.http.push(rule);
            }
        }
        let Some((value, reference)) = found else { return Ok(()) };
        let place = if let Some((file, pointer)) = reference.split_once('#') {
            Place::Field { file: lookup.files[file].path.clone(), pointer: pointer.into() }
        } else {
            self.env.insert(reference, placeholder(&table.name));
            Place::Variable(value)
        };
        let refresh = table.refresh.clone().filter(|_| matches!(place, Place::Field { .. }));
        let token_url = refresh.as_ref().and_then(|refresh| lookup.first(&refresh.url)).unwrap_or_default();
        if !token_url.is_empty() {
            self.http.push(rule("POST", Target::parse(&token_url)?.as_rule(), None)?);
        }
        let origins = origins.into_iter().collect();
        self.logins.push(Login {
            name: table.name.clone(),
            origins,
            header: table.header.clone(),
            token_url,
            place,
            refresh,
        });
        Ok(())
    }

    /// Whether the agent has a model to talk to.
    pub fn has_server(&self) -> bool {
        !self.http.is_empty()
    }

    /// Returns the rules and variables that the agent needs.
    pub fn rules(&self) -> Rules {
        let linked = self.links.values().filter(|target| target.is_absolute()).cloned();
        Rules {
            write: [self.state.clone()].into(),
            exec: self.installation.iter().cloned().chain(linked).chain([self.state.clone()]).collect(),
            http: self.http.clone(),
            env: self.env.clone(),
            ..Rules::default()
        }
    }

    /// Creates the run's directory, and brings its copies of the user's settings up to date.
    pub fn prepare_state(&self) -> anyhow::Result<()> {
        let failure = |name: &str| format!("cannot prepare {}", self.state.join(name).display());
        let directory = StateDirectory::open(&self.state).with_context(|| failure(""))?;
        // The record is beside the directory, where no run can change it.
        let record = self.state.with_added_extension("copied.json");
        let mut copied: BTreeMap<String, Value> = atomic_file::load(&record, COPIED_FORMAT)?;
        let last_copied = copied.clone();
        for (key, file) in &self.table.files {
            let Some(name) = &file.to else { continue };
            let format = Format::of_copy(name);
            let real = self.lookup.files.get(key);
            let mut users = real.map_or_else(|| Map::new().into(), |real| self.shareable(file, &real.content));
            settings::append(&mut users, self.lookup.expand_all(&file.add).unwrap_or_default());
            let existing = directory.read(name).ok().and_then(|file| format.read(file).ok());
            let mut copy = existing.clone().unwrap_or_else(|| users.clone());
            settings::apply_changes(&mut copy, copied.get(name).unwrap_or(&Value::Null), &users);
            let is_here = |login: &&Login| matches!((&login.place, real), (Place::Field { file, .. }, Some(real)) if *file == real.path);
            let logins = self.logins.iter().filter(is_here).zip(real.into_iter().cycle());
            let forced = logins.map(|(login, real)| login.placeholders(&real.content));
            for fields in forced.chain(self.lookup.expand_all(&file.set)) {
                settings::apply_changes(&mut copy, &Value::Null, &fields);
            }
            let is_needed = existing.is_some() || copy.as_object().is_some_and(|fields| !fields.is_empty());
            if is_needed && existing.as_ref() != Some(&copy) {
                directory.write(name, format.write(&copy)?).with_context(|| failure(name))?;
            }
            copied.insert(name.clone(), users);
        }
        for (name, template) in &self.table.texts {
            directory.write(name, self.lookup.expand(template).unwrap_or_default()).with_context(|| failure(name))?;
        }
        for (name, target) in &self.links {
            directory.link(name, target).with_context(|| failure(name))?;
        }
        if copied != last_copied {
            atomic_file::store(&record, COPIED_FORMAT, &copied)?;
        }
        Ok(())
    }

    /// Returns the part of a real file that a run may see.
    fn shareable(&self, file: &FileTable, content: &Value) -> Value {
        let expand = |pointer: &String| keys(pointer).iter().map(|key| self.lookup.expand(key)).collect();
        let pointers = |pointers: &[String]| pointers.iter().filter_map(expand).collect::<Vec<_>>();
        match &file.keep {
            Some(kept) => settings::only(content, &pointers(kept)),
            None => settings::without(content, &pointers(&file.drop)),
        }
    }
}

fn read_settings(table: &AgentTable, project: &Project, state: &Path) -> anyhow::Result<Lookup> {
    let mut lookup = Lookup { home: project.home.clone(), variables: project.variables.clone(), ..Lookup::default() };
    for (name, path) in [("state", state), ("workspace", &project.workspace), ("agsh", &Binary::Cli.path()?)] {
        lookup.variables.insert(name.into(), text::from_os(path));
    }
    let config = lookup.first(&table.config).unwrap_or_default();
    lookup.variables.insert("config".into(), config);
    for (key, file) in &table.files {
        let mut paths = file.from.iter().filter_map(|template| lookup.expand(template)).map(PathBuf::from);
        let Some(path) = paths.find(|path| path.exists()) else { continue };
        // A run could put there a base URL, to which the user's key would then go.
        if project.resolve_own(&path).is_none() {
            anyhow::bail!(
                "{} is in the workspace, where a run could change it; keep {}'s own settings outside",
                path.display(),
                table.program
            );
        }
        let content = document::read(&path)?;
        lookup.files.insert(key.clone(), RealFile { path, content });
    }
    for reference in &table.variables {
        let fields = lookup.field(reference).and_then(Value::as_object).cloned().unwrap_or_default();
        let is_variable = |name: &String| !name.contains(char::is_lowercase);
        let texts = fields.into_iter().filter_map(|(name, value)| Some((name, value.as_str()?.to_owned())));
        lookup.variables.extend(texts.filter(|(name, _)| is_variable(name)));
    }
    Ok(lookup)
}
