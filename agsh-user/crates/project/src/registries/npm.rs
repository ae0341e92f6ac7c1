//! npm's registries, which pnpm and yarn take from the same settings.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::path::{Path, PathBuf};

use agsh_base::text;
use anyhow::Context as _;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::Value;

use crate::project::Project;
use crate::registries::manager::{Found, Manager, Registry, Settings, basic, expand, moved_or, read_settings};
use crate::tool::Tool;

pub(super) struct Npm;

impl Manager for Npm {
    fn programs(&self) -> &'static [&'static str] {
        &["npm"]
    }

    fn variables(&self) -> &'static [&'static str] {
        &["NPM_", "NODE_AUTH_TOKEN"]
    }

    fn files(&self, project: &Project) -> Vec<PathBuf> {
        let system = ["/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc"].map(PathBuf::from);
        system.into_iter().chain([moved_or(project, "NPM_CONFIG_USERCONFIG", ".npmrc")]).collect()
    }

    fn ask(&self, project: &Project) -> anyhow::Result<Vec<Found>> {
        let npm = Tool::find(project, self.programs()).context("npm is gone")?;
        let listed = npm.output(&["config", "list", "--json", "--no-update-notifier", "--logs-max=0"])?;
        let listed: BTreeMap<String, Value> = serde_json::from_str(&listed).ok().context("npm printed no settings")?;
        // npm prints no token, so they are read from the files that it names.
        let mut secrets = BTreeMap::new();
        for file in ["globalconfig", "userconfig"].iter().filter_map(|key| listed.get(*key)?.as_str()) {
            let text = expand(project, "", &read_settings(Path::new(file))?);
            let pairs = text.lines().filter_map(|line| line.split_once('='));
            secrets
                .extend(pairs.map(|(key, value)| (key.trim().into(), value.trim().trim_matches(['"', '\'']).into())));
        }
        let registries = listed.iter().filter(|(key, _)| *key == "registry" || key.ends_with(":registry"));
        let found = registries.filter_map(|(key, url)| Found::at(key, url.as_str()?));
        Ok(found
            .map(|found| {
                let authorization = authorization(&secrets, &found.registry.url);
                found.or_with(authorization)
            })
            .collect())
    }

    fn sample_page(&self) -> Option<&'static str> {
        Some("npm/latest")
    }

    fn link_in(&self, page: &str) -> Option<String> {
        Some(serde_json::from_str::<Value>(page).ok()?.pointer("/dist/tarball")?.as_str()?.into())
    }

    fn settings_without_files(&self, registries: &[Registry]) -> BTreeMap<String, String> {
        let main = registries.iter().filter(|registry| registry.name == "registry");
        main.map(|registry| ("npm_config_registry".into(), registry.url.clone())).collect()
    }

    fn settings(&self, registries: &[Registry], cache: &Path) -> Settings {
        // An audit is a POST, which the run may not send.
        let mut npmrc = String::from("audit=false\n");
        let mut env = BTreeMap::from([("npm_config_userconfig".into(), text::from_os(cache.join("npmrc")))]);
        for Registry { name, url, .. } in registries {
            let _ = writeln!(npmrc, "{name}={url}");
            if name == "registry" {
                let names = ["COREPACK_NPM_REGISTRY", "YARN_NPM_REGISTRY_SERVER", "YARN_REGISTRY"];
                env.extend(names.map(|name| (name.into(), url.trim_end_matches('/').into())));
            }
        }
        Settings { env, files: [("npmrc".into(), npmrc)].into() }
    }
}

/// Returns the header from the settings of the longest start of `url` that has any, as npm does.
fn authorization(settings: &BTreeMap<String, String>, url: &str) -> Option<String> {
    let url = &url[url.find("//")?..];
    let mut starts = url.rmatch_indices('/').flat_map(|(slash, _)| [&url[..=slash], &url[..slash]]);
    starts.find_map(|start| {
        let get = |key: &str| settings.get(&format!("{start}:{key}"));
        let password = || String::from_utf8(BASE64_STANDARD.decode(get("_password")?).ok()?).ok();
        let token = get("_authToken").map(|token| format!("Bearer {token}"));
        let pair = get("_auth").map(|pair| format!("Basic {pair}"));
        token.or(pair).or_else(|| Some(basic(get("username")?, &password()?)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_goes_only_to_the_urls_beneath_its_key() {
        let settings = [("//example.org/:_auth", "YTpi"), ("//example.org/team/:_authToken", "t")];
        let settings = settings.map(|(key, value)| (key.into(), value.into())).into();
        for (url, expected) in [
            ("https://example.org/team/npm/", Some("Bearer t")),
            ("https://example.org/teams/", Some("Basic YTpi")),
            ("https://example.org.example.net/team/", None),
            ("https://example.org:8443/", None),
        ] {
            assert_eq!(authorization(&settings, url).as_deref(), expected, "{url}");
        }
    }
}
