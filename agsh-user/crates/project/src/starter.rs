//! The manifest that a project starts with, whose roles are chosen by the files in it.

use std::path::{Path, PathBuf};

pub const FILE_NAME: &str = "agsh.toml";
/// Each language's role, with the files whose presence shows that a project needs it.
const LANGUAGES: [(&str, &[&str]); 5] = [
    ("python", &["pyproject.toml", "setup.py", "setup.cfg", "requirements.txt", "Pipfile", ".pre-commit-config.yaml"]),
    ("node", &["package.json"]),
    ("rust", &["Cargo.toml"]),
    ("go", &["go.mod"]),
    ("java", &["pom.xml", "build.gradle", "build.gradle.kts"]),
];
/// How many top-level entries of the workspace are searched for subprojects.
const MAX_ENTRIES: usize = 1000;

const RULES: &str = r#"
[fs]
# read = ["/srv/docs"]
# deny = ["private"]

[net]
# listen = ["localhost:3000"]
# connect = ["localhost:5432"]

[limits]
# memory = "4GiB"
# wall_time = "1h"
"#;

pub fn roles_for(workspace: &Path) -> Vec<&'static str> {
    let entries = std::fs::read_dir(workspace).into_iter().flatten().flatten().take(MAX_ENTRIES);
    let parts = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let dirs: Vec<PathBuf> = parts.map(|entry| entry.path()).chain([workspace.into()]).collect();
    let found = |file: &&str| dirs.iter().any(|dir| dir.join(file).is_file());
    let languages = LANGUAGES.into_iter().filter(|(_, files)| files.iter().any(found)).map(|(role, _)| role);
    std::iter::once("engineer").chain(languages).chain(["project"]).collect()
}

pub fn manifest(roles: &[&str]) -> String {
    format!(
        "# What a run may do in this project. Try a rule with: agsh why --manifest {FILE_NAME} read PATH\n\
         version = 1\nextends = {roles:?}\n{RULES}"
    )
}
