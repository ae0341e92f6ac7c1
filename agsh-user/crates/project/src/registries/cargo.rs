//! cargo's sparse registries.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, anyhow};
use serde_json::Value;

use crate::project::Project;
use crate::registries::manager::{Found, Manager, Registry, Settings, first_url, moved_or, read_settings};
use crate::tool::Tool;

/// cargo's name for its default registry.
const DEFAULT: &str = "crates-io";
/// Nothing can listen on port 0.
const NO_SERVER: &str = "socks5h://127.0.0.1:0";

pub(super) struct Cargo;

impl Manager for Cargo {
    fn programs(&self) -> &'static [&'static str] {
        &["cargo"]
    }

    fn variables(&self) -> &'static [&'static str] {
        &["CARGO_HOME", "CARGO_REGISTRIES_"]
    }

    fn files(&self, project: &Project) -> Vec<PathBuf> {
        let home = moved_or(project, "CARGO_HOME", ".cargo");
        ["config.toml", "config", "credentials.toml", "credentials"].map(|name| home.join(name)).into()
    }

    fn ask(&self, project: &Project) -> anyhow::Result<Vec<Found>> {
        let mut files = Vec::new();
        for path in self.files(project) {
            let file = toml::from_str::<Value>(&read_settings(&path)?);
            files.push(file.map_err(|_| anyhow!("{} is not valid TOML", path.display()))?);
        }
        let in_files = |pointer: &str| files.iter().rev().find_map(|file| file.pointer(pointer)?.as_str());
        let of_registry = |name: &str, key: &str| {
            project.variable(&variable(name, key)).or_else(|| in_files(&format!("/registries/{name}/{key}")))
        };
        let names_in = |table: &'static str| files.iter().filter_map(move |file| file[table].as_object()).flatten();
        let mut names: Vec<_> =
            names_in("registries").chain(names_in("source")).map(|(name, _)| name.clone()).collect();
        let variables = project.variables.keys();
        let in_variables = variables.filter_map(|name| name.strip_prefix("CARGO_REGISTRIES_")?.strip_suffix("_INDEX"));
        names.extend(in_variables.map(str::to_ascii_lowercase));
        names.sort();
        names.dedup();

        let mut found = Vec::new();
        for name in &names {
            let index = of_registry(name, "index").or_else(|| in_files(&format!("/source/{name}/registry")));
            let registry = index.and_then(|index| Found::at(name, index.strip_prefix("sparse+")?));
            found.extend(registry.map(|registry| registry.or_with(of_registry(name, "token").map(Into::into))));
        }
        // The default registry's token is only for publishing, so the run does without it.
        if in_files(&format!("/source/{DEFAULT}/replace-with")).is_none() {
            found.push(default_registry(project)?);
        }
        Ok(found)
    }

    fn sample_page(&self) -> Option<&'static str> {
        Some("config.json")
    }

    fn link_in(&self, page: &str) -> Option<String> {
        let config: Value = serde_json::from_str(page).ok()?;
        let template = config["dl"].as_str()?;
        Some(match template.split_once('{') {
            Some((start, _)) => start.into(),
            None => format!("{}/serde/1.0.0/download", template.trim_end_matches('/')),
        })
    }

    /// The run reads the user's `config.toml` itself.
    fn settings(&self, registries: &[Registry], _cache: &Path) -> Settings {
        let mut settings = Settings::default();
        for Registry { name, url, token, .. } in registries.iter().filter(|registry| registry.name != DEFAULT) {
            settings.env.insert(variable(name, "index"), format!("sparse+{url}"));
            // cargo asks a private registry for nothing unless it has some token.
            if token.is_some() {
                settings.env.insert(variable(name, "token"), agsh_policy::http::placeholder("registry"));
                settings.env.insert(variable(name, "credential-provider"), "cargo:token".into());
            }
        }
        settings
    }
}

fn variable(registry: &str, key: &str) -> String {
    format!("CARGO_REGISTRIES_{registry}_{key}").to_ascii_uppercase().replace('-', "_")
}

/// cargo names the address of its default registry only when it cannot reach it.
fn default_registry(project: &Project) -> anyhow::Result<Found> {
    let mut cargo = Tool::find(project, Cargo.programs()).context("cargo is gone")?;
    cargo.variables.retain(|name, _| !name.starts_with("CARGO_") && !name.eq_ignore_ascii_case("no_proxy"));
    let cargo = cargo.with("CARGO_HOME", project.config.join("empty/cargo")).with("CARGO_HTTP_PROXY", NO_SERVER);
    let errors = cargo.with("CARGO_NET_RETRY", "0").run(&["search", "serde"], "")?.errors;
    let index = first_url(str::from_utf8(&errors)?).and_then(|url| url.strip_suffix("config.json"));
    index.and_then(|url| Found::at(DEFAULT, url)).context("cargo did not name its default registry")
}
