//! `detect = ["caches"]`: a directory for package managers' caches that lasts between a project's runs. It is never the
//! user's own cache, from which they would later install outside the sandbox.

use std::collections::BTreeMap;

use anyhow::Context as _;

use crate::project::Project;
use crate::rules::Rules;
use crate::state::StateDirectory;

/// `npm install` has husky write git's hooks anew, which no run may do. `HUSKY=0` stops that, but would switch off the
/// hooks too, so node sets it for husky's own program alone.
const SKIP_HUSKY: (&str, &str) =
    ("skip-husky.cjs", r"if (/node_modules\/(\.bin\/husky$|husky\/)/.test(process.argv[1])) process.env.HUSKY = '0';");

/// An engine gets the run's variables and cannot read the cache, so its node must not be told to load a file there.
pub fn rules(project: &Project, has_engine: bool) -> anyhow::Result<Rules> {
    let cache = project.cache()?;
    let mut rules = Rules { write: [cache.clone()].into(), exec: [cache.clone()].into(), ..Rules::default() };
    if !has_engine && project.workspace.join(".husky").is_dir() {
        let file = serde_json::to_string(&cache.join(SKIP_HUSKY.0))?;
        rules.env.insert("NODE_OPTIONS".into(), format!("--require {file}"));
    }
    Ok(rules)
}

/// Creates the directory, with `files` in it.
pub fn prepare(project: &Project, files: &BTreeMap<String, String>) -> anyhow::Result<()> {
    let cache = project.cache()?;
    let prepare = || {
        let directory = StateDirectory::open(&cache)?;
        // cargo keeps its settings in the directory of its cache.
        let cargo = project.directory("CARGO_HOME").unwrap_or_else(|| project.home.join(".cargo"));
        for name in ["config", "config.toml"] {
            if cargo.join(name).exists() {
                directory.link(&format!("cargo/{name}"), &cargo.join(name))?;
            }
        }
        let browsers = project.home.join(".cache/ms-playwright");
        if browsers.exists() {
            directory.link("ms-playwright", &browsers)?;
        }
        directory.write(SKIP_HUSKY.0, SKIP_HUSKY.1)?;
        files.iter().try_for_each(|(name, text)| directory.write(name, text))
    };
    prepare().with_context(|| format!("cannot prepare {}", cache.display()))
}
