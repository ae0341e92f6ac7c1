//! The indexes of pip and uv.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, anyhow};

use crate::project::Project;
use crate::registries::manager::{Found, Manager, Registry, Settings, first_url, moved_or, read_settings};
use crate::tool::Tool;

/// The name of an index that a tool uses when nothing is set. It needs no variable.
const BUILT_IN: &str = "";

/// Starts pip under `python3 -I -S`, which reads no `.pth` file. After `pip install -e .`, such a file has Python
/// import from the workspace. If pip is not installed, this takes the copy that a new virtual environment would get.
const START_PIP: &str = r#"
import glob, importlib.util, os, runpy, site, sys, sysconfig
sys.path += site.getsitepackages([os.path.dirname(os.path.dirname(sys.executable)), sys.prefix])
sys.path += [site.getusersitepackages()]
bundled = sysconfig.get_config_var("WHEEL_PKG_DIR") or sysconfig.get_path("stdlib") + "/ensurepip/_bundled"
sys.path += glob.glob(bundled + "/pip-*.whl")
if importlib.util.find_spec("pip"):
    runpy.run_module("pip", run_name="__main__")
"#;

pub(super) struct Python;

impl Manager for Python {
    fn programs(&self) -> &'static [&'static str] {
        &["python3", "uv"]
    }

    fn variables(&self) -> &'static [&'static str] {
        &["PIP_", "UV_", "XDG_CONFIG_"]
    }

    fn files(&self, project: &Project) -> Vec<PathBuf> {
        let config = moved_or(project, "XDG_CONFIG_HOME", ".config");
        let own = [config.join("pip/pip.conf"), moved_or(project, "PIP_CONFIG_FILE", ".pip/pip.conf")];
        let system = ["/etc/pip.conf", "/etc/xdg/pip/pip.conf"].map(PathBuf::from);
        own.into_iter().chain(system).chain(uv_files(project)).collect()
    }

    fn ask(&self, project: &Project) -> anyhow::Result<Vec<Found>> {
        let mut indexes = pip_indexes(project)?;
        indexes.extend(uv_indexes(project)?);
        let found = indexes.iter().filter_map(|(name, url)| Found::at(name, url));
        Ok(found.map(|found| found.or_netrc(project)).collect())
    }

    fn sample_page(&self) -> Option<&'static str> {
        Some("pip/")
    }

    fn link_in(&self, page: &str) -> Option<String> {
        let links = page.split("href=").skip(1).filter_map(|rest| rest.split(['"', '\'']).nth(1));
        links.filter(|link| link.contains(".whl") || link.contains(".tar.gz")).last().map(Into::into)
    }

    /// Each index is named for the variable that sets it.
    fn settings_without_files(&self, registries: &[Registry]) -> BTreeMap<String, String> {
        self.settings(registries, Path::new("")).env
    }

    fn settings(&self, registries: &[Registry], _cache: &Path) -> Settings {
        let mut env = BTreeMap::<String, String>::new();
        for Registry { name, url, .. } in registries.iter().filter(|registry| registry.name != BUILT_IN) {
            env.entry(name.clone()).and_modify(|urls| *urls = format!("{urls} {url}")).or_insert_with(|| url.clone());
        }
        Settings { env, ..Settings::default() }
    }
}

fn pip_indexes(project: &Project) -> anyhow::Result<Vec<(&'static str, String)>> {
    let Some(python) = Tool::find(project, &["python3"]) else { return Ok(Vec::new()) };
    let python = python.with("COLUMNS", "999");
    let pip = |command: &str, argument: &str| {
        let output = python.output(&["-I", "-S", "-c", START_PIP, command, argument]);
        output.map_err(|_| anyhow!("`pip {command} {argument}` failed"))
    };
    let listed = pip("config", "list")?;
    let get = |key: &str| {
        let in_section = |section| listed.lines().find_map(|line| line.strip_prefix(&format!("{section}.{key}=")));
        let value = [":env:", "install", "global"].into_iter().find_map(in_section)?;
        Some(value.trim_matches(['\'', '"']).replace("\\n", " "))
    };
    let mut indexes = Vec::new();
    if let Some(url) = get("index-url") {
        indexes.push(("PIP_INDEX_URL", url));
    } else {
        let help = pip("install", "--help")?;
        indexes.extend(url_in_help(&help, "--index-url <"));
    }
    let extra = get("extra-index-url").unwrap_or_default();
    indexes.extend(extra.split_whitespace().map(|url| ("PIP_EXTRA_INDEX_URL", url.into())));
    Ok(indexes)
}

fn uv_files(project: &Project) -> [PathBuf; 2] {
    [moved_or(project, "XDG_CONFIG_HOME", ".config").join("uv/uv.toml"), "/etc/uv/uv.toml".into()]
}

/// uv has no stable way to print its settings, so they are read from its variables and files.
fn uv_indexes(project: &Project) -> anyhow::Result<Vec<(&'static str, String)>> {
    let Some(uv) = Tool::find(project, &["uv"]) else { return Ok(Vec::new()) };
    let variable = |name: &str| uv.variables.get(name).filter(|value| !value.is_empty()).cloned();
    let mut default = variable("UV_DEFAULT_INDEX").or_else(|| variable("UV_INDEX_URL"));
    let listed = ["UV_INDEX", "UV_EXTRA_INDEX_URL"].into_iter().filter_map(variable).collect::<Vec<_>>().join(" ");
    let mut others: Vec<String> = listed.split_whitespace().filter_map(first_url).map(Into::into).collect();
    for path in uv_files(project) {
        let file: toml::Table =
            read_settings(&path)?.parse().map_err(|_| anyhow!("{} is not valid TOML", path.display()))?;
        for index in file.get("index").and_then(toml::Value::as_array).into_iter().flatten() {
            let url = index.get("url").and_then(toml::Value::as_str).context("an index of uv's has no `url`")?;
            if index.get("default").and_then(toml::Value::as_bool) == Some(true) {
                default.get_or_insert(url.into());
            } else {
                others.push(url.into());
            }
        }
        default = default.or_else(|| Some(file.get("index-url")?.as_str()?.into()));
    }
    let default = match default {
        Some(url) => Some(("UV_DEFAULT_INDEX", url)),
        None => url_in_help(&uv.output(&["pip", "install", "--help"])?, "--default-index <"),
    };
    Ok(default.into_iter().chain(others.into_iter().map(|url| ("UV_INDEX", url))).collect())
}

/// Returns the default that a tool's help gives for `option`.
fn url_in_help(help: &str, option: &str) -> Option<(&'static str, String)> {
    Some((BUILT_IN, first_url(help.split_once(option)?.1)?.into()))
}
