//! `detect = ["registries"]`: read-only access to the registry that each package manager is set to use.
//!
//! agsh knows no registry's address. It asks the package manager, with the user's own settings and never the project's,
//! which a run can write. It then asks the registry where its files are.

mod answers;
mod cargo;
mod go;
mod manager;
mod maven;
mod npm;
mod probe;
mod python;

use std::collections::BTreeMap;
use std::path::Path;

use agsh_base::error::describe;
use agsh_policy::{HttpRule, HttpRuleSpec, Origin, Purpose, Target};
use anyhow::Context as _;

use crate::project::Project;
use crate::registries::manager::{Manager, Settings};
use crate::rules::{PRIVATE_NETWORKS, Rules};

/// The package manager of each language's role.
const MANAGERS: [(&str, &dyn Manager); 5] = [
    ("python", &python::Python),
    ("node", &npm::Npm),
    ("rust", &cargo::Cargo),
    ("go", &go::Go),
    ("java", &maven::Maven),
];

#[derive(Default)]
pub struct Registries {
    pub rules: Rules,
    /// Settings files for the project's cache directory, by their names there.
    pub files: BTreeMap<String, String>,
    pub tokens: Vec<Token>,
    pub warnings: Vec<String>,
}

/// A registry's token, which is read from the user's settings only when the broker needs it.
pub struct Token {
    /// The name of its secret.
    pub name: String,
    pub origin: Origin,
    /// Whether the value is a bearer token, and not the whole of the `Authorization` header.
    pub is_bearer: bool,
    url: String,
    manager: &'static dyn Manager,
    project: Project,
}

impl Token {
    pub fn value(&self) -> anyhow::Result<String> {
        let found = self.manager.ask(&self.project)?.into_iter().find(|found| found.registry.url == self.url);
        let header = found.and_then(|found| found.authorization).context("your settings no longer have it")?;
        Ok(header.strip_prefix("Bearer ").filter(|_| self.is_bearer).unwrap_or(&header).into())
    }
}

/// Finds the registries for the languages among `roles`. A package manager that cannot be asked gets none.
/// Without a `cache` for files of settings, only variables point to them.
pub fn find(project: &Project, roles: &[&str], cache: Option<&Path>) -> anyhow::Result<Registries> {
    let mut all = Registries::default();
    for (role, manager) in MANAGERS.into_iter().filter(|(role, _)| roles.contains(role)) {
        let registries = answers::get(project, role, manager).unwrap_or_else(|error| {
            all.warnings.push(format!("no registry is granted for {role}: {}", describe(error.as_ref())));
            Vec::new()
        });
        for (index, registry) in registries.iter().enumerate() {
            let name = format!("registry-{role}-{}", index + 1);
            let origin = Target::parse(&registry.url).map_err(anyhow::Error::msg)?.origin;
            for prefix in &registry.prefixes {
                let is_own = Target::parse(prefix).is_ok_and(|target| target.origin == origin);
                let rule = HttpRule::try_from(HttpRuleSpec {
                    origin: format!("your {role} registry"),
                    purpose: Some(Purpose::Registry),
                    url: format!("{prefix}**"),
                    methods: vec!["GET".into(), "HEAD".into()],
                    secret: (is_own && registry.token.is_some()).then(|| name.clone()),
                    // The user chose the registry, which is often on a company's network. Only it chose the others.
                    addresses: PRIVATE_NETWORKS.iter().filter(|_| is_own).map(ToString::to_string).collect(),
                    ..HttpRuleSpec::default()
                });
                match rule {
                    Ok(rule) if all.rules.http.contains(&rule) => {}
                    Ok(rule) => all.rules.http.push(rule),
                    Err(problem) => all.warnings.push(format!("the registry {prefix} is not granted: {problem}")),
                }
            }
            if let Some(kind) = registry.token
                && all.rules.http.iter().any(|rule| rule.secret() == Some(&name))
            {
                let is_bearer = kind == manager::TokenKind::Bearer;
                let url = registry.url.clone();
                all.tokens.push(Token { name, origin, is_bearer, url, manager, project: project.clone() });
            }
        }
        if !registries.is_empty() {
            let settings = match cache {
                Some(cache) => manager.settings(&registries, cache),
                None => Settings { env: manager.settings_without_files(&registries), ..Settings::default() },
            };
            all.rules.env.extend(settings.env);
            all.files.extend(settings.files);
        }
    }
    Ok(all)
}
