//! Lets mise's shims choose the user's versions in a run. They stop at settings that they cannot read, and the user's own
//! can hold tokens in `[env]`, so the run gets a copy of only the versions.

use std::collections::BTreeMap;

use agsh_base::text;
use agsh_policy::Source;
use toml::Table;

use crate::installation::Search;
use crate::project::Project;
use crate::rules::Rules;

const COPY: &str = "mise/config/config.toml";
const TABLES: [&str; 3] = ["tools", "alias", "tool_alias"];
/// It says whether files such as `.nvmrc` choose a version.
const SETTING: &str = "idiomatic_version_file_enable_tools";

/// Returns the variables for the run, and the files for its cache. Returns `None` if the user has no mise.
pub fn find(project: &Project) -> anyhow::Result<Option<(Rules, BTreeMap<String, String>)>> {
    if Search::of(project).which("mise").is_none() {
        return Ok(None);
    }
    let all_settings = project.directory("XDG_CONFIG_HOME").unwrap_or_else(|| project.home.join(".config"));
    let directory = project.directory("MISE_CONFIG_DIR").unwrap_or_else(|| all_settings.join("mise"));
    let file = project.directory("MISE_GLOBAL_CONFIG_FILE").unwrap_or_else(|| directory.join("config.toml"));
    let own: Table = match project.resolve_own(&file) {
        Some(file) => Source::read(&file)?.parse()?,
        None => Table::new(),
    };
    let cache = project.cache()?.join("mise");
    let variables = [
        ("MISE_CONFIG_DIR", cache.join("config")),
        ("MISE_CACHE_DIR", cache.join("cache")),
        ("MISE_STATE_DIR", cache.join("state")),
        // mise also looks for settings in each directory above the workspace.
        ("MISE_IGNORED_CONFIG_PATHS", directory),
        // Whatever the project's settings do, they do it inside the sandbox.
        ("MISE_TRUSTED_CONFIG_PATHS", project.workspace.clone()),
    ];
    let env = variables.into_iter().map(|(name, path)| (name.into(), text::from_os(&path))).collect();
    Ok(Some((Rules { env, ..Rules::default() }, [(COPY.into(), versions(own).to_string())].into())))
}

fn versions(mut settings: Table) -> Table {
    let chosen = settings.get("settings").and_then(|table| table.get(SETTING)).cloned();
    settings.retain(|name, _| TABLES.contains(&name));
    // A tool's other options can hold a URL with a password, or a command.
    for (_, tool) in settings.get_mut("tools").and_then(|tools| tools.as_table_mut()).into_iter().flatten() {
        let listed = match tool {
            toml::Value::Array(listed) => listed.as_mut_slice(),
            one => std::slice::from_mut(one),
        };
        for options in listed.iter_mut().filter_map(|version| version.as_table_mut()) {
            options.retain(|name, _| ["version", "path", "prefix", "ref", "os"].contains(&name));
        }
    }
    settings.extend(chosen.map(|value| ("settings".into(), Table::from_iter([(SETTING.into(), value)]).into())));
    settings
}
