//! What agsh needs to know of each package manager.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Context as _;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::outside;
use crate::project::Project;

pub(super) trait Manager: Sync {
    /// The programs that may be asked.
    fn programs(&self) -> &'static [&'static str];

    /// The starts of the names of the variables that can change the answer, in capitals.
    fn variables(&self) -> &'static [&'static str];

    /// The files that can change the answer.
    fn files(&self, project: &Project) -> Vec<PathBuf>;

    /// Returns the registries that the user's settings name. This uses no network.
    fn ask(&self, project: &Project) -> anyhow::Result<Vec<Found>>;

    /// Returns the path of a page, beneath a registry's URL, that leads to a package's file.
    fn sample_page(&self) -> Option<&'static str> {
        None
    }

    /// Returns the link to a package's file in the sample page.
    fn link_in(&self, _page: &str) -> Option<String> {
        None
    }

    /// Returns what points the package manager at `registries` in a run, which cannot read the user's settings.
    fn settings(&self, registries: &[Registry], cache: &Path) -> Settings;

    /// Like [`Self::settings`], for a sandbox that gets no files.
    fn settings_without_files(&self, _registries: &[Registry]) -> BTreeMap<String, String> {
        BTreeMap::new()
    }
}

#[derive(Default)]
pub(super) struct Settings {
    pub env: BTreeMap<String, String>,
    /// By their names in the project's cache directory.
    pub files: BTreeMap<String, String>,
}

/// A registry without its token.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Registry {
    /// What the package manager uses it for, such as an npm scope.
    pub name: String,
    /// It ends with a slash.
    pub url: String,
    /// The URLs beneath which the run may read, each ending with a slash.
    pub prefixes: Vec<String>,
    pub token: Option<TokenKind>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum TokenKind {
    Bearer,
    Other,
}

/// It does not implement `Debug` or `Serialize`, so that no message or file can get the token.
pub(super) struct Found {
    pub registry: Registry,
    /// The value of the `Authorization` header.
    pub authorization: Option<String>,
}

impl Found {
    /// Takes a user and a password out of `url`. Returns nothing if it is not a web address, as a local directory's is.
    pub(super) fn at(name: &str, url: &str) -> Option<Self> {
        let mut url = Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
        let decode = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let user = decode(url.username());
        let password = decode(url.password().unwrap_or_default());
        let authorization = (!user.is_empty() || !password.is_empty()).then(|| basic(&user, &password));
        url.set_username("").and_then(|()| url.set_password(None)).ok()?;
        url.set_query(None);
        url.set_fragment(None);
        let url = format!("{}/", url.as_str().trim_end_matches('/').replace('*', "%2A"));
        let registry = Registry { name: name.into(), prefixes: vec![url.clone()], url, token: None };
        Some(Self { registry, authorization })
    }

    /// Sets the header, unless the URL had a password.
    pub(super) fn or_with(mut self, authorization: Option<String>) -> Self {
        self.authorization = self.authorization.or(authorization);
        self
    }

    /// Takes the password for this registry's host from the user's `.netrc`, unless the URL had one.
    pub(super) fn or_netrc(self, project: &Project) -> Self {
        let entry = || {
            let hosts = read_settings(&netrc_path(project)).ok()?.parse::<netrc::Netrc>().ok()?.hosts;
            let entry = hosts.get(Url::parse(&self.registry.url).ok()?.host_str()?)?;
            Some(basic(&entry.login, &entry.password))
        };
        let authorization = entry();
        self.or_with(authorization)
    }
}

pub(super) fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

pub(super) fn netrc_path(project: &Project) -> PathBuf {
    moved_or(project, "NETRC", ".netrc")
}

/// Returns the path in the user's `variable`, or else `usual` in their home.
pub(super) fn moved_or(project: &Project, variable: &str, usual: &str) -> PathBuf {
    let mut only = project.variable(variable).map(|value| (variable.into(), value.into())).into_iter().collect();
    outside::keep_safe_variables(&mut only, &project.workspace, |_| false);
    let moved = only.remove(variable).map(PathBuf::from);
    moved.filter(|path| path.is_absolute()).unwrap_or_else(|| project.home.join(usual))
}

/// Returns the text of one of the user's settings files, which is empty if there is no such file.
pub(super) fn read_settings(path: &Path) -> anyhow::Result<String> {
    if !path.is_file() {
        return Ok(String::new());
    }
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// Replaces each `${NAME}` in `text`, in which `prefix` comes before the name, with the user's variable.
pub(super) fn expand(project: &Project, prefix: &str, text: &str) -> String {
    let replace =
        |text: String, (name, value): (&String, &String)| text.replace(&format!("${{{prefix}{name}}}"), value);
    project.variables.iter().fold(text.into(), replace)
}

/// Returns the first web address in `text`.
pub(super) fn first_url(text: &str) -> Option<&str> {
    let start = ["https://", "http://"].iter().filter_map(|scheme| text.find(scheme)).min()?;
    text[start..].split(|it: char| it.is_whitespace() || "`>),".contains(it)).next()
}
