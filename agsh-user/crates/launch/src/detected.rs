//! Adds the rules that depend on this machine to a run's roles: those of each `[agent]` table, and of `detect`.

use std::collections::BTreeMap;
use std::path::Path;

use agsh_agents::{Agent, Login};
use agsh_base::error::describe;
use agsh_base::home::Home;
use agsh_base::text;
use agsh_manifest::{CACHE_VARIABLE, Files};
use agsh_policy::{Body, ServerSpec, Source};
use agsh_project::amend::ManifestFile;
use agsh_project::keys::{self, Keys};
use agsh_project::registries::{self, Token};
use agsh_project::{Project, caches, mise, programs};

/// What was found on this machine for one run.
#[derive(Default)]
pub(crate) struct Detected {
    project: Option<Project>,
    pub agents: Vec<Agent>,
    /// The file to which the user can add rights at the prompt.
    pub manifest_file: Option<ManifestFile>,
    pub warnings: Vec<String>,
    has_caches: bool,
    /// The package managers' settings, by their names in the cache directory.
    cache_files: BTreeMap<String, String>,
    tokens: Vec<Token>,
    keys: Option<Keys>,
}

impl Detected {
    /// Adds the rules to `files`. It changes nothing that a run uses.
    pub(crate) fn add_to(files: &mut Files, project: Project, home: &Home) -> anyhow::Result<Self> {
        let wants = |name: &str| files.bodies().any(|body| body.detect.iter().any(|listed| listed == name));
        let mut detected = Self { has_caches: wants("caches") || wants("registries"), ..Self::default() };
        let mut added = Vec::new();
        if wants("programs") {
            added.push(programs::rules(&project).into_role("your PATH")?);
            match mise::find(&project) {
                Ok(Some((rules, cache_files))) => {
                    added.push(rules.into_role("your mise")?);
                    detected.cache_files = cache_files;
                    detected.has_caches = true;
                }
                Ok(None) => {}
                Err(error) => {
                    detected.warnings.push(format!("mise's shims will not work: {}", describe(error.as_ref())));
                }
            }
        }
        if wants("registries") {
            let found = registries::find(&project, &role_names(&files.roles), Some(&project.cache()?))?;
            added.push(found.rules.into_role("your package managers' settings")?);
            detected.cache_files.extend(found.files);
            detected.tokens = found.tokens;
            detected.warnings.extend(found.warnings);
        }
        if wants("key_agents") {
            let mut keys = keys::find(&project)?;
            added.push(std::mem::take(&mut keys.rules).into_role("your key agents")?);
            detected.warnings.append(&mut keys.warnings);
            detected.keys = Some(keys);
        }

        // With `[model]`, the agent uses the gateway and needs no login of its own.
        let wants_logins = files.bodies().all(|body| body.model.is_none());
        let has_engine = files.bodies().any(|body| body.engine.is_some());
        for (role, _) in files.roles.iter().filter(|(_, body)| body.is_agent) {
            let agent = Agent::find(role, &project, wants_logins)?;
            let (source, body) = agent.rules().into_role(&format!("the agent {}", agent.program))?;
            added.push((
                source,
                if has_engine { Body { engine: Some(Box::new(body)), ..Body::default() } } else { body },
            ));
            detected.agents.push(agent);
        }

        if detected.has_caches {
            let cache = project.cache()?;
            added.push(caches::rules(&project, has_engine)?.into_role("the project's cache")?);
            let bodies = files.roles.iter_mut().chain(&mut files.manifest).map(|(_, body)| body);
            for value in bodies.filter(|body| body.has_cache()).flat_map(|body| body.env_set.values_mut()) {
                *value = value.replace(CACHE_VARIABLE, &text::from_os(&cache));
            }
        }
        for (name, own) in files.of_servers(home)? {
            added.extend(detected.for_server(name, &own.files, &project)?);
        }
        files.roles.extend(added);
        Ok(Self { project: Some(project), ..detected })
    }

    /// Returns the roles that give a server what its own `files` detect. It gets nothing from the project's cache,
    /// which the run can write.
    fn for_server(
        &mut self,
        name: &str,
        files: &[(Source, Body)],
        project: &Project,
    ) -> anyhow::Result<Vec<(Source, Body)>> {
        let wants = |name: &str| files.iter().any(|(_, body)| body.detect.iter().any(|listed| listed == name));
        let mut added = Vec::new();
        if wants("programs") {
            added.push(programs::rules(project).into_role("your PATH")?);
        }
        if wants("registries") {
            let mut found = registries::find(project, &role_names(files), None)?;
            added.push(found.rules.into_role("your package managers' settings")?);
            found.tokens.retain(|token| self.tokens.iter().all(|known| known.name != token.name));
            self.tokens.extend(found.tokens);
            self.warnings.extend(found.warnings);
        }
        let as_table = |(source, rights)| {
            let spec = ServerSpec { name: name.into(), origin: format!("the server {name}"), ..ServerSpec::default() };
            (source, Body { servers: vec![(spec, rights)], ..Body::default() })
        };
        Ok(added.into_iter().map(as_table).collect())
    }

    /// Creates the directories and files that the added rules name.
    pub(crate) fn prepare(&self) -> anyhow::Result<()> {
        let Some(project) = &self.project else { return Ok(()) };
        if self.has_caches {
            caches::prepare(project, &self.cache_files)?;
        }
        self.keys.iter().try_for_each(Keys::prepare)?;
        self.agents.iter().try_for_each(Agent::prepare_state)
    }

    /// Takes the logins that the caller must lend to the run.
    pub(crate) fn take_logins(&mut self) -> Vec<Login> {
        let of_agents = self.agents.iter_mut().flat_map(|agent| std::mem::take(&mut agent.logins));
        of_agents.chain(self.tokens.drain(..).map(Login::from)).collect()
    }
}

fn role_names(files: &[(Source, Body)]) -> Vec<&str> {
    files.iter().filter_map(|(source, _)| Path::new(source.name()).file_stem()?.to_str()).collect()
}
